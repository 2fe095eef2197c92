"""`maxtext eval tasks=` beside lm-eval's own `hf` model, on local 5-shot tasks of four choices.

Both run in float32, each as a command of its own. The examples are either the same for every
question (`sampler: first_n`, as in MMLU) or drawn anew (lm-eval's default). The choices are either
letters, which the peer scores in one pass, or phrases. Our times include compiling.

    python -m benchmarks.lm_eval_tasks --torch PYTHON

PYTHON needs torch, transformers, accelerate and lm_eval. Ours needs the `eval` extra.
"""

import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure

_PEOPLE = "Anna", "Boris", "Clara", "David", "Elena", "Farid", "Grace", "Hugo"
_THINGS = "key", "map", "lamp", "coin", "letter", "violin", "basket", "hammer", "scarf", "clock"
_PLACES = (
    *("in the kitchen", "under the bed", "behind the door", "on the roof", "near the river"),
    *("at the station", "inside the barn", "beside the stairs", "above the fireplace"),
)
_PROMPTS = {
    "letters": "{{story}}\n"
    "{% for x in choices %}{{'ABCD'[loop.index0]}}. {{x}}\n{% endfor %}Answer:",
    "phrases": "{{story}}\nAnswer:",
}


def question(rng: random.Random) -> dict[str, Any]:
    """Returns a story of two things in two places, and four answers to where one of them is."""
    people, things, places = (rng.sample(x, 4) for x in (_PEOPLE, _THINGS, _PLACES))
    facts = [f"{people[i]} left the {things[i]} {places[i]}." for i in range(2)]
    asked, choices = rng.randrange(2), rng.sample(places, 4)
    story = f"{' '.join(facts)} Where is the {things[asked]}?"
    return {"story": story, "choices": choices, "answer": choices.index(places[asked])}


def write_task(folder: Path, examples: str, choices: str, questions: int) -> str:
    """Writes a task and its data, and returns its name."""
    name, rng = f"{examples}_{choices}", random.Random(0)
    files = {split: str(folder / f"{name}_{split}.jsonl") for split in ("train", "test")}
    for path, count in zip(files.values(), (200, questions), strict=True):
        Path(path).write_text("".join(json.dumps(question(rng)) + "\n" for _ in range(count)))
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "fewshot_split": "train",
        "num_fewshot": 5,
        "fewshot_config": {"sampler": "first_n" if examples == "fixed" else "default"},
        "output_type": "multiple_choice",
        "doc_to_text": _PROMPTS[choices],
        "doc_to_choice": list("ABCD") if choices == "letters" else "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / f"{name}.yaml").write_text(json.dumps(task))  # JSON is YAML.
    return name


def run(command: list[Any], output: Path, environment: dict[str, str] | None) -> dict[str, Any]:
    """Runs a command. Returns what it wrote to `output`, with its "wall" and "cpu" seconds."""
    started, used = time.perf_counter(), measure.children_cpu_seconds()
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    seconds = {"wall": time.perf_counter() - started, "cpu": measure.children_cpu_seconds() - used}
    return json.loads(output.read_text()) | seconds


def main() -> None:
    parser = measure.parser(__doc__, shared=["torch", "only", "json"])
    parser.add_argument("--model", default=measure.DEFAULT_MODEL)
    parser.add_argument("--questions", type=int, default=24, help="of letters; a third of phrases")
    parser.add_argument("--batch-sizes", default="1,4,8", help="the peer takes the fastest")
    options = parser.parse_args()
    measure.describe_machine()
    # `datasets` would report each load, even of a local file, to a counter on the web.
    theirs = measure.torch_environment() | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    rows, sizes = [], options.batch_sizes.split(",")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        output, script = folder / "output.json", measure.HERE / "lm_eval_peer.py"

        def peer(task: str, *arguments: Any) -> dict[str, Any]:
            command = [options.torch, script, options.model, folder, task, output, *arguments]
            return run(command, output, theirs)

        if len(sizes) > 1:  # The first is run twice, as its first run warms the process up.
            most = max(map(int, sizes))
            tried = peer(write_task(folder, "fixed", "letters", most), sizes[0], most, *sizes)
            print(", ".join(f"batch size {n}: {tried[n]['seconds']:.2f} s" for n in sizes))
            sizes.sort(key=lambda size: tried[size]["seconds"])
        for examples, choices in itertools.product(("fixed", "random"), _PROMPTS):
            count = options.questions // (1 if choices == "letters" else 3)
            if options.only not in (task := write_task(folder, examples, choices, count)):
                continue
            keys = [f"load_parameters_path={options.model}", f"tasks={folder}/{task}.yaml"]
            keys += ["dtype=float32", f"output_file={output}", "overwrite_output=True"]
            ours = run([sys.executable, "-m", "maxtext", "eval", *keys], output, None)
            rows.append({"Examples": examples, "Choices": choices, "Questions": str(count)})
            rows[-1] |= compare(task, ours, peer(task, sizes[0]), sizes[0])
    print(f"Each cell has ours, then the peer's at batch size {sizes[0]}")
    measure.print_table(rows)
    measure.write_json(options.json, rows)


def compare(task: str, ours: dict[str, Any], theirs: dict[str, Any], size: str) -> dict[str, str]:
    """Returns a row of the table."""

    def times(own: float, other: float) -> str:
        return f"{own:.1f} s, {other:.1f} s ({other / own:.1f}x)"

    logprobs = [[x for x, _ in own["filtered_resps"]] for own in ours["samples"][task]]
    difference = np.abs(np.subtract(logprobs, theirs[size]["logprobs"])).max()
    return {
        "Requests": times(ours["eval"]["request_seconds"], theirs[size]["seconds"]),
        "Whole command": times(ours["wall"], theirs["wall"]),
        "Its CPU time": times(ours["cpu"], theirs["cpu"]),
        "Accuracy": f"{ours['results'][task]['acc,none']:.3f}, {theirs[size]['accuracy']:.3f}",
        "Log-likelihoods differ by": f"{difference:.0e}",
    }


if __name__ == "__main__":
    main()
