"""Draws docs/performance.svg: `python benchmarks/plot.py ATTENTION.json STEP.json OUT.svg`.

The inputs come from the benchmarks' --json. It needs Matplotlib, which is not a dependency of ours.
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot


def main(attention: str, step: str, output: str) -> None:
    """Draws the two benchmarks' JSON files as one chart."""
    ratios = {
        f"{kind}, {case}": seconds["PyTorch"] / seconds["ours"]
        for kind, path in (("attention", attention), ("whole step", step))
        for case, seconds in json.loads(Path(path).read_text()).items()
        if "PyTorch" in seconds
    }
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, chart = pyplot.subplots(figsize=(8, 3.6), layout="constrained")
    colours = ["#2a6fb0" if name.startswith("attention") else "#d9822b" for name in ratios]
    chart.bar_label(chart.barh(list(ratios), list(ratios.values()), color=colours), fmt=" %.1fx")
    chart.axvline(1, color="black", linewidth=1)
    chart.set_xlabel("Our speed as a multiple of PyTorch's (float32, forward and backward)")
    chart.invert_yaxis()
    chart.margins(x=0.1)
    chart.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
