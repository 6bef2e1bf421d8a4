"""From a command line to an algorithm's `main`."""

import functools
import sys
from collections.abc import Callable, Sequence

from ppomux.algos.support import flags, ranks, settings
from ppomux.algos.support.log import plain_errors, say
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
    return flags.read(args_class, argv, prog, functools.partial(settings.resolve, args_class))
