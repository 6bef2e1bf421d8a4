"""`ppomux COMMAND`: finds the command's module and hands it the rest of the line."""

import importlib
import importlib.metadata
import sys

import tyro

from ppomux.algos.support.failure import plain_errors

# Modules are imported on demand, so that `serve` runs without torch.
COMMANDS = {
    "train": ("ppomux.algos.ppo_continuous", "train a policy for continuous actions"),
    "train-hybrid": ("ppomux.algos.ppo_hybrid", "train a policy for discrete or mixed actions"),
    "eval": ("ppomux.commands.evaluate", "measure a policy, or a baseline"),
    "play": ("ppomux.commands.play", "watch a policy, or record a video of it"),
    "export": ("ppomux.commands.export", "write a policy as ONNX or as NumPy arrays"),
    "plot": ("ppomux.commands.plot", "draw learning curves in the terminal or into a PNG"),
    "serve": ("ppomux.commands.serve", "run a simulator server by hand"),
}
USAGE = "\n".join(
    [
        "usage: ppomux COMMAND [FLAGS]\n",
        *(f"  {name:<14}{summary}" for name, (_, summary) in COMMANDS.items()),
        "\nppomux COMMAND --help lists a command's flags.",
    ]
)


def main() -> None:
    name, *argv = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(USAGE)
    elif name == "--version":
        print(importlib.metadata.version("ppomux"))
    elif name not in COMMANDS:
        sys.exit(f"error: unknown command {name!r}: choose from {', '.join(COMMANDS)}")
    else:
        with plain_errors():
            module = importlib.import_module(COMMANDS[name][0])
            if name.startswith("train"):
                module.launch(module.Args, module.main, argv, f"ppomux {name}")
            else:
                module.main(tyro.cli(module.Options, args=argv, prog=f"ppomux {name}"))


if __name__ == "__main__":
    main()
