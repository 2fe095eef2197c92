"""The smoke cases: the arguments of each, and the checks of its metrics and checkpoints."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from maxtext.configs import loader
from maxtext.configs.schema import Config
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError, shorten
from maxtext.jobs.builders import data
from maxtext.reporting import trackers

_SUITE = json.loads(Path(__file__).with_name("cases.json").read_text())
APIS: dict[str, list[str]] = _SUITE["apis"]
_BUILT_IN = "train_files={python_library}/[a-c]*.py", "eval_files={python_library}/d*.py"


@dataclasses.dataclass(frozen=True)
class Case:
    """One of MaxText's smoke cases: its name, and the keys that make it."""

    name: str
    overrides: Sequence[str]

    @property
    def run_name(self) -> str:
        """The name of its run, which a resume shares with the save before it."""
        return re.sub("_(save|resume)$", "", self.name)

    @property
    def resumes(self) -> bool:
        """Whether it goes on from the case before it."""
        return self.name.endswith("_resume")

    def arguments(self, api: str, keys: Sequence[str], devices: int = 8) -> list[str]:
        """Returns MaxText's arguments, which are for 8 devices, with `keys` for paths and sizes."""
        paths = ("dataset_path=", "tokenizer_path=", "ici_fsdp_parallelism=")
        common = [key for key in _SUITE["common"] if not key.startswith(paths)]
        own = list(self.overrides)
        if "ici_tensor_parallelism=4" in own and devices != 8:
            shards = math.gcd(devices, 4)
            own += [f"ici_tensor_parallelism={shards}", f"per_device_batch_size={1 / shards}"]
            own += ["ici_fsdp_parallelism=-1"]
        return [_SUITE["config"], *APIS[api], *common, *keys, *own]


CASES = [Case(case["name"], case["overrides"]) for case in _SUITE["cases"]]


def matching(words: str) -> list[Case]:
    """Returns the cases whose name holds one of the words, with the save that a resume needs."""
    wanted = [word.strip() for word in words.split(",") if word.strip()] or [""]
    if word := next((x for x in wanted if not any(x in case.name for case in CASES)), None):
        names = ", ".join(case.name for case in CASES)
        raise UserError(f"filter: no case has {shorten(word)} in its name. They are {names}")
    chosen = [case for case in CASES if any(word in case.name for word in wanted)]
    resumed = {case.run_name for case in chosen if case.resumes}
    return [case for case in CASES if case in chosen or case.run_name in resumed]


def with_defaults(
    given: Sequence[str], variables: Mapping[str, str], devices: int, on_cpu: bool
) -> list[str]:
    """Returns the user's keys, with built-in data and a small model added if they name none."""
    c = loader.load(["steps=1", *given], variables).config
    named, keys = {key.partition("=")[0] for key in given}, []
    if c.dataset_type == "files" or not named & {"dataset_type", "dataset_path"}:
        keys += ["dataset_type=files", *_BUILT_IN]
    if not c.tokenizer_path:
        keys += ["tokenizer_type=bytes"]
    if not named & {"model_name", "load_parameters_path"}:
        width, layers, length = (64, 2, 64) if on_cpu else (1024, 4, 1024)
        tokens = Tokenizer(data.tokenizer_config(c)).size if c.tokenizer_path else 256
        width = math.lcm(width, devices)
        keys += [f"base_emb_dim={width}", f"base_mlp_dim={2 * width}", "base_num_query_heads=4"]
        keys += ["base_num_kv_heads=4", f"head_dim={16 if on_cpu else 128}"]
        keys += [f"base_num_decoder_layers={layers}", f"max_target_length={length}"]
        keys += [f"vocab_size={tokens + -tokens % 128}"]
    return [*keys, *given]


def records(folder: Path, name: str = "learning/loss") -> list[dict[str, float]]:
    """Returns the lines of a run's metrics that have the named metric."""
    path = folder / trackers.METRICS
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if f'"{name}"' in line and line.endswith("}")]


def errors(case: Case, c: Config, folder: Path, log: str) -> Iterator[str]:
    """Yields what is wrong with a run that has ended with status 0."""
    first = c.steps // 2 if case.resumes else 0
    made = records(folder)
    steps, losses = [int(r["step"]) for r in made], [r["learning/loss"] for r in made]
    if steps != list(range(c.steps)) or log.count("completed step:") != c.steps - first:
        yield f"it should make steps {first} to {c.steps - 1}, and the run has {steps}"
        return
    if not all(map(math.isfinite, losses)):
        yield "a loss is not finite"
    if f"in flax {'nnx' if c.enable_nnx else 'linen'}" not in log.lower():
        yield "it ran under the other API"
    # Synthetic data repeats one batch, so weights that were lost would bring the first loss back.
    if first and (f"checkpoints/{first - 1}/items" not in log or losses[first] >= losses[0]):
        yield f"it did not go on from the weights of step {first - 1}"
    evaluated = [int(r["step"]) for r in records(folder, "eval/avg_loss")]
    if evaluated != (list(range(0, c.steps, c.eval_interval)) if c.eval_interval > 0 else []):
        yield f"it evaluated after steps {evaluated}"
    if bool(c.profiler) != any(folder.glob("tensorboard/plugins/profile/*/*.xplane.pb")):
        yield f"its profile does not agree with profiler={c.profiler}"
    wanted = sorted({*range(0, c.steps, c.checkpoint_period), c.steps - 1, max(0, first - 1)})
    wanted = wanted[-(c.max_num_checkpoints_to_keep or 0) :]
    saved = sorted(int(path.parent.name) for path in folder.glob("checkpoints/*[0-9]/items"))
    if saved != (wanted if c.enable_checkpointing else []):
        yield f"it should save steps {wanted}, and saved {saved}"
    elif saved:
        items = folder / f"checkpoints/{saved[-1]}/items"
        layout = (
            (items / "manifest.ocdbt").exists(),
            json.loads((items / "_METADATA").read_text())["use_zarr3"],
        )
        if layout != (c.checkpoint_storage_use_ocdbt, c.checkpoint_storage_use_zarr3):
            yield "its checkpoint has not the OCDBT and Zarr settings that were asked for"
