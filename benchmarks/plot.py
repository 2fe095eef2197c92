"""Draws docs/performance.svg: `python benchmarks/plot.py FOLDER OUT.svg`.

The folder has the --json of each benchmark below, under its name.
It needs Matplotlib, which is not a dependency of ours.
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

# Each benchmark's label and colour.
BENCHMARKS = {
    "fine_tuning": ("SmolLM2-135M", "#2e8b57"),
    "train_step": ("21M step", "#d9822b"),
    "attention": ("attention", "#2a6fb0"),
}


def main(folder: str, output: str) -> None:
    """Draws the benchmarks' JSON files as one chart."""
    ratios, colours = {}, []
    for name, (label, colour) in BENCHMARKS.items():
        for case, seconds in json.loads(Path(folder, f"{name}.json").read_text()).items():
            if "PyTorch" in seconds:
                ratios[f"{label}, {case}"] = seconds["PyTorch"] / seconds["ours"]
                colours.append(colour)
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, chart = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    chart.bar_label(chart.barh(list(ratios), list(ratios.values()), color=colours), fmt=" %.1fx")
    chart.axvline(1, color="black", linewidth=1)
    chart.set_xlabel("Our speed as a multiple of PyTorch's (float32, forward and backward)")
    chart.invert_yaxis()
    chart.margins(x=0.1)
    chart.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
