"""`ppomux plot`"""

from dataclasses import dataclass

import tyro

from ppomux.algos.support.curves import read_curves
from ppomux.algos.support.flags import FilePath
from ppomux.commands import charts
from ppomux.net.errors import PpomuxError


@dataclass
class Options:
    """Draw learning curves in the terminal, or into a PNG."""

    runs: tyro.conf.Positional[tuple[FilePath, ...]] = ()
    """run folders"""
    tag: str = "charts/return_last_100"
    """any of the run's TensorBoard tags"""
    out: FilePath | None = None
    """write this PNG instead of drawing in the terminal"""


def main(options: Options) -> None:
    if not options.runs:
        raise PpomuxError("name at least one run folder")
    if options.out:
        charts.check_png(options.out)
    distinct = len({run.resolve().name for run in options.runs}) == len(options.runs)
    names = {run.resolve().name if distinct else str(run): run for run in options.runs}
    panel = {name: [charts.curve(read_curves(run), options.tag, run)] for name, run in names.items()}
    if options.out:
        charts.write_png(options.out, {"": panel}, options.tag)
        print(f"Wrote {options.out}")
    else:
        print(charts.as_text(panel, options.tag))
