"""What RL reports: the names of its main metrics, and the sample completions that a run keeps."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from maxtext.io import storage

REWARD, LENGTH, KL = "rewards/score/mean", "completions/mean_length", "learning/kl"
EVAL_REWARD = "eval/avg_reward"
FILE = "completions.jsonl"
FORMAT_VERSION = 1
_MAX_COMPLETIONS, _MAX_CHARACTERS = 8, 4000  # Of one sample, and of one text.
_MAX_LINE_BYTES = 2**20


class Sample(NamedTuple):
    """One prompt of a step, and its completions with their rewards. A reward may be None."""

    step: int
    prompt: str
    completions: list[str]
    rewards: list[float | None]


def fields(prompt: str, texts: Sequence[str], rewards: Sequence[float | None]) -> dict[str, Any]:
    """Returns a line of the file, but for its step. A long text loses its middle."""
    return {
        "format_version": FORMAT_VERSION,
        "prompt": _shortened(prompt),
        "completions": list(map(_shortened, texts[:_MAX_COMPLETIONS])),
        "rewards": list(rewards[:_MAX_COMPLETIONS]),
    }


def _shortened(text: str) -> str:
    if (excess := len(text) - _MAX_CHARACTERS) <= 0:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{excess:,} characters are left out]\n{text[-half:]}"


def read(folder: str) -> list[Sample]:
    """Returns a run's samples in order.

    Damaged lines are skipped. Where a restart repeated steps, only their latest samples are kept.
    """
    samples: list[Sample] = []
    for file in storage.pieces(f"{folder}/{FILE}"):
        with file.open() as content:
            while line := content.readline(_MAX_LINE_BYTES):
                with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
                    sample = _parse(json.loads(line))
                    while samples and samples[-1].step >= sample.step:
                        samples.pop()
                    samples.append(sample)
    return samples


def _parse(line: Any) -> Sample:
    if line["format_version"] > FORMAT_VERSION or len(line["completions"]) != len(line["rewards"]):
        raise ValueError
    rewards = [None if reward is None else float(reward) for reward in line["rewards"]]
    return Sample(int(line["step"]), str(line["prompt"]), [*map(str, line["completions"])], rewards)
