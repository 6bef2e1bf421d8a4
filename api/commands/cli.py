"""`ppomux COMMAND`: finds the command's module and hands it the rest of the line."""

import argparse
import importlib
import importlib.metadata
import sys

from ppomux.algos.support import flags
from ppomux.algos.support.log import plain_errors

# Modules are imported on demand, so that `serve` runs without torch.
COMMANDS = {
    "train": ("ppomux.algos.ppo_continuous", "train a policy for continuous actions"),
    "train-hybrid": ("ppomux.algos.ppo_hybrid", "train a policy for discrete or mixed actions"),
    "train-recurrent": ("ppomux.algos.ppo_recurrent", "train a policy with memory"),
    "imitate": ("ppomux.algos.imitate", "teach an agent a policy that you have, for train to improve"),
    "sweep": ("ppomux.commands.sweep", "train with several values of some flags, and several seeds"),
    "compare": ("ppomux.commands.compare", "judge runs over their seeds"),
    "eval": ("ppomux.commands.evaluate", "measure a policy, or a baseline"),
    "play": ("ppomux.commands.play", "watch a policy, or record a video of it"),
    "export": ("ppomux.commands.export", "write a policy as ONNX or as NumPy arrays"),
    "plot": ("ppomux.commands.plot", "draw learning curves in the terminal or into a PNG"),
    "serve": ("ppomux.commands.serve", "run a simulator server by hand"),
}
USAGE = "\n".join(
    [
        "usage: ppomux COMMAND [FLAGS]\n",
        *(f"  {name:<17}{summary}" for name, (_, summary) in COMMANDS.items()),
        "\nppomux COMMAND --help lists a command's flags. The training commands also take --algorithm FILE.py.",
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
            (_train if COMMANDS[name][0].startswith("ppomux.algos") else _other)(name, argv)


def _train(name: str, argv: list[str]) -> None:
    from ppomux.algos.support import agent, launch

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)  # the file decides which other flags there are
    parser.add_argument("--algorithm", default=COMMANDS[name][0].rpartition(".")[2])
    chosen, argv = parser.parse_known_args(argv)
    module = agent.load_algorithm(chosen.algorithm)
    launch.launch(module.Args, module.main, argv, f"ppomux {name}")


def _other(name: str, argv: list[str]) -> None:
    module = importlib.import_module(COMMANDS[name][0])
    if name == "sweep":  # it takes a trainer's flags besides its own
        module.run(argv)
    else:
        module.main(flags.read(module.Options, argv, f"ppomux {name}", lambda typed: module.Options(**typed)))
