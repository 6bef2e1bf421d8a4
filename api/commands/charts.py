"""Learning curves in the terminal or as a PNG. `plot` draws one per run, and `compare` one per group of seeds."""

import io
import itertools
import math
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ppomux.algos.support.curves import Point
from ppomux.algos.support.folder import check_output, write_output
from ppomux.net.errors import PpomuxError, optional

Panel = Mapping[str, Sequence[Sequence[Point]]]  # by label, the curves of some runs
COLUMNS = 3


def curve(curves: Mapping[str, list[Point]], tag: str, run: Path) -> list[Point]:
    if not curves:
        raise PpomuxError(f"{run} has no curves: it is not a run folder, or its first update is not done")
    if tag not in curves:
        raise PpomuxError(f"{run} has no curve {tag}. It has: {', '.join(sorted(curves))}")
    if not (points := [point for point in curves[tag] if math.isfinite(point.value)]):
        raise PpomuxError(f"every value of {tag} in {run} is NaN or infinite")
    return points


def check_png(path: Path) -> None:
    if path.suffix != ".png":
        raise PpomuxError(f"--out must end in .png, got {path}")
    check_output(path, ".png")
    optional("matplotlib", "plot")


def aligned(runs: Sequence[Sequence[Point]]) -> tuple[np.ndarray, np.ndarray]:
    """The steps that all the runs have reached, and each one's values there."""
    steps = np.unique([point.step for run in runs for point in run])
    shared = steps[(steps >= max(run[0].step for run in runs)) & (steps <= min(run[-1].step for run in runs))]
    steps = shared if len(shared) else steps
    return steps, np.array([np.interp(steps, *np.array(run).T[:2]) for run in runs])


def as_text(panel: Panel, tag: str) -> str:
    plotext = optional("plotext", "plot")
    columns, rows = shutil.get_terminal_size()
    plotext.clear_figure()
    plotext.theme("clear")
    plotext.plot_size(columns, min(rows - 1, 30))
    for (label, runs), colour in zip(panel.items(), itertools.cycle(["blue", "red", "green", "magenta", "cyan"])):
        steps, values = aligned(runs)
        plotext.plot(steps.tolist(), values.mean(0).tolist(), label=label, color=colour)
    plotext.title(tag)
    plotext.xlabel("steps")
    return plotext.build() if sys.stdout.isatty() else plotext.uncolorize(plotext.build())


def write_png(path: Path, panels: Mapping[str, Panel], tag: str) -> None:
    """A line is the mean of its runs, and its band goes from the lowest of them to the highest."""
    columns, rows = min(len(panels), COLUMNS), -(-len(panels) // COLUMNS)
    size = (6, 3.6) if len(panels) == 1 else (4 * columns, 3 * rows)
    figure = optional("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    labels = list(dict.fromkeys(label for panel in panels.values() for label in panel))
    for number, (title, panel) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, number + 1, title=title, xlabel="steps", ylabel=tag)
        for label, runs in panel.items():
            (steps, values), colour = aligned(runs), f"C{labels.index(label) % 10}"
            axes.plot(steps, values.mean(0), color=colour)
            axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)
        axes.grid(alpha=0.3)
        legend = axes.legend(axes.lines, list(panel), fontsize="small").get_texts() if any(labels) else []
        for text in [*legend, axes.title, axes.yaxis.label]:
            text.set_parse_math(False)  # a name with $ in it is no formula
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    write_output(path, file.getvalue())
