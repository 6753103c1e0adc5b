"""The figures of a period's report: the wind rose and the probability of detection."""

import itertools
from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from glt_jax.evaluation.results import LeakScores
from glt_jax.reporting import plots

_SECTOR_COUNT = 16
_MAX_CLASS_COUNT = 4  # Of speeds, and of the rings that mark shares.
_DPI = 180  # These figures are narrow enough for a phone, and are enlarged on other screens.


def plot_wind_rose(direction: np.ndarray, speed: np.ndarray) -> Figure:
    """Plots the share of rows by wind sector and speed.

    Args:
        direction: Compass degrees from which the wind blows, ``[rows]``.
        speed: In any unit, and not negative, ``[rows]``.
    """
    sector_degrees = 360 / _SECTOR_COUNT
    sectors = np.round(direction / sector_degrees) % _SECTOR_COUNT
    locator = MaxNLocator(_MAX_CLASS_COUNT, steps=[1, 2, 5, 10])
    speed_edges = [*locator.tick_values(0, np.quantile(speed, 0.9) or 1)[:-1], np.inf]
    counts, _, _ = np.histogram2d(speed, sectors, [speed_edges, np.arange(_SECTOR_COUNT + 1)])
    shares = counts / len(direction)
    angles = np.deg2rad(sector_degrees * np.arange(_SECTOR_COUNT))

    figure = plots.create_figure(height=3.5, width=3.3, dpi=_DPI)
    axes = figure.add_subplot(projection="polar", theta_offset=np.pi / 2, theta_direction=-1)
    colours = matplotlib.colormaps["Blues"](np.linspace(0.3, 1, len(shares)))
    for index, (low, high) in enumerate(itertools.pairwise(speed_edges)):
        axes.bar(
            angles,
            shares[index],
            width=0.9 * angles[1],
            bottom=shares[:index].sum(axis=0),
            color=colours[index],
            label=f"{low:g} to {high:g}" if np.isfinite(high) else f"over {low:g}",
        )
    axes.set_xticks(angles[::2], ["N", "NE", "E", "SE", "S", "SW", "W", "NW"])
    axes.set_yticks(locator.tick_values(0, shares.sum(axis=0).max())[1:])
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.tick_params(axis="y", labelsize=7)
    axes.grid(alpha=0.5)
    figure.legend(
        loc="outside lower center",
        ncols=len(shares),
        title="wind speed",
        fontsize=8,
        columnspacing=1,
        handlelength=1,
    )
    return figure


def plot_detection_probability(scores_by_rate: Mapping[float, LeakScores]) -> Figure:
    """Plots the share of simulated leaks detected at each rate in kg/h, with its 95% interval."""
    rates = list(scores_by_rate)
    shares = [scores["detected"] / scores["leaks"] for scores in scores_by_rate.values()]
    lower, upper = np.transpose([scores["detected_share_95"] for scores in scores_by_rate.values()])

    figure = plots.create_figure(height=2.9, width=4.2, dpi=_DPI)
    axes = figure.subplots()
    axes.fill_between(rates, lower, upper, color=plots.BLUE, alpha=0.2, lw=0)
    axes.plot(rates, shares, "o-", color=plots.BLUE, ms=4, clip_on=False)
    axes.set(title="Simulated leaks", xlabel="leak rate, kg/h", ylabel="probability of detection")
    axes.set(xscale="log", ylim=(0, 1))
    axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.3)
    return figure
