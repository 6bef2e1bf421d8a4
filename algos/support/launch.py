"""From a command line to an algorithm's `main`."""

import sys
from collections.abc import Callable, Sequence

from ppomux.algos.support import command_line, ranks, settings
from ppomux.algos.support.console import say
from ppomux.algos.support.failure import plain_errors
from ppomux.algos.support.settings import A
from ppomux.algos.support.stopping import Stop


def launch(args_class: type[A], main: Callable[[A], object], argv: Sequence[str] | None = None, prog: str = "") -> None:
    with plain_errors():
        try:
            ranks.join()
            main(parse(args_class, sys.argv[1:] if argv is None else argv, prog))
        except Stop as stop:  # before there was anything to save
            say(str(stop))
        finally:
            ranks.leave()


def parse(args_class: type[A], argv: Sequence[str], prog: str = "") -> A:
    early, _ = command_line.scout(argv, ("env_id", "resume", "init_from", "config"))
    early = {name: value for name, value in early.items() if value != "None"}  # as tyro reads that word
    args = command_line.read(args_class, argv, prog, settings.shown_defaults(args_class, early))
    return settings.resolve(args_class, command_line.typed(args, argv))
