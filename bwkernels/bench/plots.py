"""Plots of a sweep: speed against cuBLAS, and a roofline. Needs matplotlib."""

import textwrap
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bwkernels.bench.precisions import LOW_PRECISIONS, precision
from bwkernels.bench.report import caption
from bwkernels.bench.results import BASELINE, Results
from bwkernels.bench.shapes import Shape

_MARKERS = "oDs^vP*X"
_TALLEST = 60  # Inches; a sweep over ranges can hold thousands of shapes.


def write_plots(results: Results, folder: Path) -> None:
    if any(row.speed for row in results.rows):
        speed_plot(results).savefig(folder / "speed.png", dpi=130)
        roofline(results).savefig(folder / "roofline.png", dpi=130)


def speed_plot(results: Results) -> Figure:
    """A line for each shape, on a logarithmic axis so that gains and losses look alike."""
    shapes = list(dict.fromkeys(row.shape for row in results.rows))
    places = {shape: place for place, shape in enumerate(shapes)}
    figure, axes = _figure(results, min(_TALLEST, 2 + 0.21 * len(shapes)))
    speeds = [1.0]
    for index, contestant in enumerate(results.contestants):
        timed = [r for r in results.rows if r.contestant == contestant]
        points = {places[row.shape]: row.speed for row in timed if row.speed}
        x, y = list(points.values()), list(points)
        if index == 0:
            axes.hlines(y, 1, x, linewidth=2, alpha=0.5)
        axes.plot(x, y, _MARKERS[index % len(_MARKERS)], markersize=5, label=contestant)
        speeds += x
    axes.axvline(1, color="black", linewidth=1)
    _ratio_axis(axes, min(speeds) / 1.08, max(speeds) * 1.08)
    axes.set_xlabel("Speed relative to cuBLAS (right is faster)")
    _shape_axis(axes, shapes)
    axes.legend(fontsize=8)
    return figure


def roofline(results: Results) -> Figure:
    """The roof is the card's memory bandwidth, and the highest rate that anyone reached."""
    figure, axes = _figure(results, 6)
    rates = []
    for index, contestant in enumerate([*results.contestants, BASELINE]):
        rows = [row for row in results.rows if row.contestant == contestant]
        points = [(_intensity(row.shape, results), row.tflops) for row in rows if row.tflops]
        marker = "k+" if contestant == BASELINE else _MARKERS[index % len(_MARKERS)]
        axes.loglog([x for x, _ in points], [y for _, y in points], marker, label=contestant)
        rates += [y for _, y in points]
    if terabytes := results.environment.get("bandwidth", 0) / 1e12:
        peak = max(rates)
        intensities = [peak / terabytes, *(_intensity(row.shape, results) for row in results.rows)]
        x = [min(intensities) / 1.5, peak / terabytes, max(intensities) * 1.5]
        label = f"{terabytes:.2f} TB/s (the card), {peak:.0f} TFLOPS (the best measured)"
        axes.loglog(x, [min(peak, value * terabytes) for value in x], color="grey", label=label)
    axes.set_xlabel("Operations for each byte of operands and result")
    axes.set_ylabel("TFLOPS")
    axes.legend(fontsize=8)
    return figure


def _intensity(shape: Shape, results: Results) -> float:
    types = LOW_PRECISIONS.get(results.environment.get("dtype", ""), precision(torch.bfloat16))
    return shape.flops / types.traffic(shape)


def _figure(results: Results, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, height), layout="constrained")
    figure.suptitle(textwrap.fill(caption(results.environment), 120), fontsize=9)
    axes = figure.subplots()
    axes.grid(alpha=0.25)
    return figure, axes


def _ratio_axis(axes: Axes, low: float, high: float) -> None:
    ticks = [0.01, 0.1, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6, 10, 100]
    if high / low < 3:
        ticks = sorted([*ticks, 0.9, 1.1])
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(low, high)


def _shape_axis(axes: Axes, shapes: list[Shape]) -> None:
    labels = [f"{shape.source}  {shape}".strip().replace("$", r"\$") for shape in shapes]
    axes.set_yticks(range(len(shapes)), labels, fontsize=7)
    axes.set_ylim(len(shapes) - 0.5, -0.5)
    for place, shape in enumerate(shapes):
        if shape.group and (place == 0 or shape.group != shapes[place - 1].group):
            axes.axhline(place - 0.5, color="grey", linewidth=0.6)
            where = axes.get_yaxis_transform()
            axes.text(1.01, place, shape.group, transform=where, va="center", parse_math=False)
