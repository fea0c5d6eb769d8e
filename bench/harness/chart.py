"""Draws the library table's ratios as a bar chart."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#555555")


def draw_chart(ratios: dict[str, dict[str, float]], path: Path) -> None:
    """`ratios[model][corpus]` is Tokenport's speed divided by the fastest peer's."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    axes = figure.subplots()
    corpora = list(next(iter(ratios.values())))
    width = 0.84 / len(corpora)
    for index, (corpus, color) in enumerate(zip(corpora, _COLORS, strict=False)):
        positions = np.arange(len(ratios)) + (index - (len(corpora) - 1) / 2) * width
        # On a log scale from 1, a ratio above 1 points up and one below 1 points down.
        heights = np.array([row[corpus] for row in ratios.values()])
        bars = axes.bar(positions, heights - 1, width, bottom=1, label=corpus, color=color)
        axes.bar_label(bars, [f"{height:.1f}" for height in heights], fontsize=8, padding=1)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(y=0.08)
    axes.set_xticks(range(len(ratios)), list(ratios))
    axes.set_title("Tokenport's speed over the fastest peer's: one core, unseen text")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(corpora), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenport"}):
        figure.savefig(path, metadata={"Date": None})
