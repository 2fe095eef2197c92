"""Draws docs/performance.svg: `python benchmarks/plot.py OUT.svg FOLDER...`.

Each folder is named after an instruction set, and has the --json of the benchmarks below. It needs
Matplotlib, which is not a dependency of ours.
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

MODELS = {"fine_tuning": "SmolLM2-135M", "train_step": "21M, float32"}  # By benchmark.


def main(output: str, *folders: str) -> None:
    """Draws the benchmarks' JSON files as one chart, with a colour for each folder."""
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, chart = pyplot.subplots(figsize=(8, 4), layout="constrained")
    cases: dict[str, int] = {}
    height = 0.8 / len(folders)
    for index, folder in enumerate(map(Path, folders)):
        ratios = {
            f"{model}, {case}": seconds["PyTorch"] / seconds["ours"]
            for benchmark, model in MODELS.items()
            for case, seconds in json.loads((folder / f"{benchmark}.json").read_text()).items()
        }
        places = [cases.setdefault(case, len(cases)) + index * height for case in ratios]
        bars = chart.barh(places, list(ratios.values()), height, align="edge", label=folder.name)
        chart.bar_label(bars, fmt=" %.1fx")
    chart.set_yticks([place + 0.4 for place in cases.values()], list(cases))
    chart.axvline(1, color="black", linewidth=1)
    chart.set_xlabel("A whole step's speed, as a multiple of PyTorch's")
    chart.invert_yaxis()
    chart.margins(x=0.1)
    chart.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(folders), frameon=False)
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
