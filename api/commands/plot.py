"""`ppomux plot`"""

import io
import math
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from ppomux.algos.support.curves import Point, read_curves
from ppomux.algos.support.flags import FilePath
from ppomux.algos.support.folder import check_output, write_output
from ppomux.net.errors import PpomuxError, optional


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
    if options.out and options.out.suffix != ".png":
        raise PpomuxError(f"--out must end in .png, got {options.out}")
    distinct = len({run.resolve().name for run in options.runs}) == len(options.runs)
    curves = {run.resolve().name if distinct else str(run): _curve(run, options.tag) for run in options.runs}
    if options.out:
        check_output(options.out, ".png")
        write_output(options.out, _png(curves, options.tag))
        print(f"Wrote {options.out}")
    else:
        print(_text(curves, options.tag))


def _curve(run: Path, tag: str) -> list[Point]:
    curves = read_curves(run)
    if not curves:
        raise PpomuxError(f"{run} has no curves: it is not a run folder, or its first update is not done")
    if tag not in curves:
        raise PpomuxError(f"{run} has no curve {tag}. It has: {', '.join(sorted(curves))}")
    if not (points := [point for point in curves[tag] if math.isfinite(point.value)]):
        raise PpomuxError(f"every value of {tag} in {run} is NaN or infinite")
    return points


def _text(curves: dict[str, list[Point]], tag: str) -> str:
    plotext = optional("plotext", "plot")
    columns, rows = shutil.get_terminal_size()
    plotext.clear_figure()
    plotext.theme("clear")
    plotext.plot_size(columns, min(rows - 1, 30))
    for (name, points), colour in zip(
        curves.items(), ["blue", "red", "green", "magenta", "cyan"] * len(curves), strict=False
    ):
        plotext.plot([p.step for p in points], [p.value for p in points], label=name, color=colour)
    plotext.title(tag)
    plotext.xlabel("steps")
    return plotext.build() if sys.stdout.isatty() else plotext.uncolorize(plotext.build())


def _png(curves: dict[str, list[Point]], tag: str) -> bytes:
    figure = optional("matplotlib.figure", "plot").Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for points in curves.values():
        axes.plot([point.step for point in points], [point.value for point in points])
    axes.set(xlabel="steps", ylabel=tag)
    axes.grid(alpha=0.3)
    for text in [*axes.legend(axes.lines, list(curves)).get_texts(), axes.yaxis.label]:
        text.set_parse_math(False)  # a name with $ in it is no formula
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()
