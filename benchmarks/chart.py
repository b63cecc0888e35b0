"""Draws docs/speed.svg from the first table of docs/benchmarks.md, so that the figures stand in one place."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"


def read_ratios():
    table = re.search(r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text("utf-8"), re.M)[0]
    header, _, *rows = ([cell.strip(" *") for cell in line.split("|")] for line in table.splitlines())
    work, peer, ratio = map(header.index, ("Work", "Fastest peer", "Ratio"))
    return sorted((float(row[ratio].rstrip("x")), f"{row[work]} ({row[peer]})") for row in rows)


if __name__ == "__main__":
    ratios, labels = zip(*read_ratios())
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "mlestat", "font.size": 9}
    figure, axes = plt.subplots(figsize=(11, 0.24 * len(ratios) + 0.7), layout="constrained")
    colours = ["#3b6ea5" if ratio >= 1 else "#b5482f" for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:g}x" for ratio in ratios], padding=3)
    axes.set(xscale="log", xlabel="Peer's time over mlestat's (repeat calls, two CPU cores)")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.set(xlim=(min(*ratios, 1) / 1.6, max(ratios) * 1.6), ylim=(-1, len(ratios)))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
