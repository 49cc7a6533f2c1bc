"""Draws time against size, with a panel for each contest."""

from collections.abc import Mapping

import matplotlib
from matplotlib.figure import Figure

from benches.page import PAGE, size_name
from benches.running import Times

COLUMNS = 3
# Ours, the peer and the limit. The colour-blind can tell these apart.
STYLES = (("#0072b2", "o-"), ("#d55e00", "s-"), ("#969696", "--"))


def draw(name: str, description: str, panels: Mapping[str, Mapping[str, Times]]) -> str:
    """Returns the Markdown that shows the plot."""
    rows = -(-len(panels) // COLUMNS)
    figure = Figure(figsize=(3.7 * COLUMNS, 2.9 * rows), layout="constrained")
    for index, (title, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, COLUMNS, index + 1)
        for (label, times), (color, marks) in zip(lines.items(), STYLES, strict=False):
            axes.loglog(*zip(*times.items(), strict=True), marks, color=color, label=label, ms=3)
        sizes = list(next(iter(lines.values())))
        ticks = sizes[:: -(-len(sizes) // 6)]
        axes.set_xticks(ticks, map(size_name, ticks), fontsize=8)
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:,g}")
        axes.minorticks_off()
        axes.grid(color="#e5e5e5")
        axes.set(title=title, ylabel="µs" if index % COLUMNS == 0 else "")
        axes.legend(frameon=False, fontsize=9)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(PAGE.parent / f"plots/{name}.svg", metadata={"Date": None, "Creator": None})
    return f"![{description}](plots/{name}.svg)"
