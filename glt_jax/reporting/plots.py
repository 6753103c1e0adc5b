"""The plot style and drawing functions that the report and the paper's figures share."""

import contextlib
import io
from collections.abc import Iterator, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from glt_jax.evaluation.scoring import EvaluationTable

BLUE = "#1f5fa8"
ORANGE = "#e69f00"
RED = "#c0392b"
GREY = "#444444"
_MAX_ANNOTATED_CELLS = 64
_MAX_TICK_LABEL_LENGTH = 16
_MAX_LINEAR_AXIS_RATIO = 30
_LEGEND_FONT_SIZE = 8
_X_AXIS_HEIGHT_POINTS = 31  # The ticks, their labels and the axis label.


@contextlib.contextmanager
def use_style() -> Iterator[None]:
    """Applies the plot style. Both create and render figures inside this context."""
    with matplotlib.rc_context(
        {
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": 10,
            "legend.frameon": False,
            "lines.linewidth": 1.1,
            "date.converter": "concise",
            "text.parse_math": False,  # Names come from users' files.
        }
    ):
        yield


def create_figure(*, height: float, width: float = 10, dpi: int = 110) -> Figure:
    """Creates a figure that needs no display. Sizes are in inches."""
    return Figure((width, height), dpi=dpi, layout="constrained")


def render_png(figure: Figure) -> bytes:
    """Returns ``figure`` as the content of a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def draw_legend_below(axes: Axes, column_count: int) -> None:
    """Draws the legend under the x axis's label, where it cannot cover any data."""
    axes.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=_X_AXIS_HEIGHT_POINTS / _LEGEND_FONT_SIZE,
        fontsize=_LEGEND_FONT_SIZE,
        ncols=column_count,
        columnspacing=1,
        handlelength=1.5,
    )


def draw_confusion(axes: Axes, evaluations: Sequence[EvaluationTable]) -> None:
    """Draws true leak size against predicted class, summed over runs on the same split."""
    sizes = evaluations[0].sizes
    classes = evaluations[0].classes
    counts = np.zeros((len(sizes), len(classes)), int)
    for evaluation in evaluations:
        rows = evaluation.table.query("scored and size >= 0")
        np.add.at(counts, (rows["size"], rows["label"]), 1)
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)

    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    if fractions.size <= _MAX_ANNOTATED_CELLS:
        for (row, column), fraction in np.ndenumerate(fractions):
            text = f"{fraction:.1%}\n{counts[row, column]:,}"
            colour = "white" if fraction > 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", color=colour, size=8)
    axes.set_xticks(range(len(classes)), [name[:_MAX_TICK_LABEL_LENGTH] for name in classes])
    axes.set_yticks(range(len(sizes)), [name[:_MAX_TICK_LABEL_LENGTH] for name in sizes])
    axes.set(xlabel="predicted class", ylabel="true class")


def configure_concentration_axis(axes: Axes, concentrations: np.ndarray, unit: str) -> None:
    """Labels the y axis, and makes it logarithmic if the maximum far exceeds the background."""
    axes.set_ylabel(f"concentration, {unit}" if unit else "concentration")
    magnitudes = np.abs(concentrations[~np.isnan(concentrations)])
    if not len(magnitudes):
        return
    background, maximum = np.quantile(magnitudes, [0.1, 1])
    if maximum > _MAX_LINEAR_AXIS_RATIO * background:
        linear_threshold = 10 ** np.ceil(np.log10(max(background, maximum / 1000)))
        axes.set_yscale("symlog", linthresh=linear_threshold, linscale=0.6)
        axes.yaxis.set_major_formatter("{x:g}")
