"""Learning: the algorithm files, their plumbing, and the `ppomux` command."""

import envs

if not hasattr(envs, "SocketVectorEnv"):
    raise SystemExit(
        f"error: another package named envs hides ppomux's ({next(iter(envs.__path__))}). If it came with osim-rl: "
        "pip uninstall osim-rl, reinstall ppomux, and see docs/gymnasium.md"
    )
