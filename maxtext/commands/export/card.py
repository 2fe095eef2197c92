"""The model card: a README.md that says what a model was made from, and how well it did.

It is written to be published, so each text of a user's goes through `publishing`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

import maxtext
from maxtext.checkpoints.adapters.ours import RunAdapter
from maxtext.checkpoints.record import Record
from maxtext.checkpoints.source import OrbaxSource
from maxtext.commands.export.contents import Contents
from maxtext.commands.export.publishing import code, public, yaml_block
from maxtext.configs import loader
from maxtext.jobs.setup import Setup
from maxtext.models.architecture import Architecture

FILE = "README.md"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
_RESULTS = {
    "loss": "Training loss, at step {step}",
    "first_eval_loss": "Evaluation loss, before training",
    "eval_loss": "Evaluation loss, at step {eval_step}",
    "eval_accuracy": "Evaluation accuracy by token, at step {eval_step}",
    "best_eval_loss": "Lowest evaluation loss, at step {best_step}",
}
# The fields of a record's `data` that say which data it was. The others are keys.
_DATA = {
    "tokens": "Digest of the tokens",
    "examples": "Examples",
    "documents": "Documents",
    "weights": "Weights of the sources",
    "tokenizer": "Digest of the tokenizer",
}


def model_card(setup: Setup, contents: Contents) -> bytes:
    """Returns the card of an export, with the front matter that the Hugging Face hub reads."""
    run = _run(setup)
    record = run.record if run else None
    hub = _hub_base(setup)
    sections = [
        f"---\n{yaml.safe_dump(_front_matter(setup, contents, record, hub), sort_keys=False)}---",
        f"# {code(public(record.config.get('run_name')) or 'model')}" if record else "# Model",
        f"This is {contents.summary}. maxtext-forest {maxtext.__version__} exported it.",
        contents.usage,
        "## Base",
        *_base(setup, record, hub),
    ]
    if run and record:
        sections += ["## Results", *_results(record, run.name)]
        sections += ["## Data", *_data(record), "## Keys", *_keys(record)]
    else:
        sections += ["## Training", "These weights carry no record of their data, keys or losses."]
    if changes := _changed_for_export(setup):
        sections += ["The export was given these keys of its own:", yaml_block(changes)]
    return ("\n\n".join(sections) + "\n").encode(errors="backslashreplace")


def _run(setup: Setup) -> OrbaxSource | None:
    """Returns the checkpoint of ours that was trained last: the adapter's, if one is named."""
    if setup.adapter:
        return OrbaxSource(setup.adapter.name) if isinstance(setup.adapter, RunAdapter) else None
    return setup.weights if isinstance(setup.weights, OrbaxSource) else None


def _hub_base(setup: Setup) -> dict[str, str]:
    """Returns the "name" and any "revision" of the hub's model that the weights first came from."""
    origin = setup.weights.origin
    # Older checkpoints have only the path that their run started from. A local one is absolute.
    hub = origin.get("hub") or {"name": origin.get("start", {}).get("path", "")}
    return hub if _HUB_NAME.fullmatch(hub["name"]) else {}


def _front_matter(
    setup: Setup, contents: Contents, record: Record | None, hub: dict[str, str]
) -> dict[str, Any]:
    keys = record.config if record else {}
    has_lora = getattr(setup.config, "lora.enable_lora")
    jobs = [job for job in ("sft", "dpo", "grpo") if keys.get(f"use_{job}")]
    tags = ["maxtext-forest", *jobs, *["lora"] * has_lora]
    front: dict[str, Any] = {"library_name": contents.library, "pipeline_tag": "text-generation"}
    if hub and (not contents.is_adapter or _adapts(setup, hub)):
        front["base_model"] = hub["name"]
        if contents.is_adapter:
            front["base_model_relation"] = "adapter"
        elif record or has_lora:
            front["base_model_relation"] = "finetune"
        elif contents.is_quantized:
            front["base_model_relation"] = "quantized"
    if keys.get("dataset_type") == "hf" and re.fullmatch(r"[\w-]+/[\w.-]+", keys["hf_path"]):
        front["datasets"] = [keys["hf_path"]]
    return front | {"tags": tags}


def _adapts(setup: Setup, hub: dict[str, str]) -> bool:
    """Returns whether the adapter's base is the hub's model itself, and not a fine-tune of it."""
    base = setup.weights.name if setup.adapter else RunAdapter(setup.weights.name).base.path
    return base == hub["name"] or base.endswith(f"/snapshots/{hub.get('revision')}")


def _base(setup: Setup, record: Record | None, hub: dict[str, str]) -> Iterator[str]:
    if hub:
        revision = f"revision {code(hub['revision'])}" if hub.get("revision") else "some revision"
        yield f"It comes from {code(hub['name'])}, at {revision}. That model's licence applies."
    start: str | None = setup.weights.name
    if record:
        given = record.config.get("load_parameters_path") or record.config.get(
            "load_full_state_path"
        )
        start = record.origin.get("start", {}).get("path") or given
    if not start:
        yield "It was trained from random weights."
    elif start != hub.get("name"):
        verb = "Its run started from" if record else "Its weights were read from"
        yield f"{verb} {code(public(start))}."
    if setup.adapter:
        yield f"It has the adapter {code(public(setup.adapter.name))}."


def _results(record: Record, items: str) -> Iterator[str]:
    results: dict[str, Any] = dict(record.results)
    numbered = re.search(r"/(\d+)/items$", items)
    step = results.setdefault("step", numbered and int(numbered[1]))
    if step is not None:
        yield f"These are the weights of step {int(step)}, counted from 0."
    steps = {key: results.get(key, "?") for key in ("step", "eval_step", "best_step")}
    rows = [
        f"| {label.format(**steps)} | {results[key]:.4f} |"
        for key, label in _RESULTS.items()
        if results.get(key) is not None
    ]
    if not rows:
        yield "This checkpoint records no losses, as those of earlier releases do not."
        return
    yield "\n".join(["| Measure | Value |", "|---|---|", *rows])
    if "eval_loss" not in results:
        yield "The run had not evaluated on held-out data."


def _data(record: Record) -> Iterator[str]:
    data = record.data
    facts = {label: data[key] for key, label in _DATA.items() if data.get(key) is not None}
    if "tokens" not in data:  # Such as synthetic data, or a teacher's logits.
        facts["Identity"] = public(data)
    facts["Rows trained on"] = record.rows
    if held_out := record.results.get("eval_data"):
        facts["Digest of the evaluation's data"] = held_out
    yield "\n".join(
        f"- {label}: {code(x if isinstance(x, str) else json.dumps(x))}"
        for label, x in facts.items()
    )


def _keys(record: Record) -> Iterator[str]:
    defaults = loader.defaults().public()
    changed = {k: x for k, x in record.config.items() if k in defaults and x != defaults[k]}
    of_model = {key: x for key, x in changed.items() if key in Architecture.model_fields}
    yield "These differ from the defaults. Of a path outside the working folder, the end is shown."
    yield yaml_block(public({key: x for key, x in changed.items() if key not in of_model}))
    if of_model:
        yield "So do these, which describe the model:"
        yield yaml_block(public(of_model))


def _changed_for_export(setup: Setup) -> dict[str, Any]:
    """Returns the keys that make the export another model than the one that is stored."""
    stored, given = setup.weights.keys, setup.config.public()
    changed = (key for key in Architecture.model_fields if key in stored)
    return public({key: given[key] for key in changed if given[key] != stored[key]})
