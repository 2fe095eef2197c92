"""Chooses the length and the number of a step's rows from the examples, for `automatic_sizes`.

MaxText's 12 rows of 2,048 tokens would make a single slow step of a small file. A checkpoint
records what was chosen, and a run that resumes keeps that.
"""

import logging
import math
from typing import Any

import numpy as np

from maxtext.configs import data_keys
from maxtext.configs.data_keys import Split
from maxtext.configs.schema import Config
from maxtext.jobs.corpus import Examples
from maxtext.jobs.setup import Setup

_EXAMPLES_IN_A_STEP = 8  # For each device.
_MAX_TOKENS = 8192  # In a row, and in a step of one device.
_PACKED_LENGTH = 512  # Short examples fill rows of up to this, which waste little at their ends.
_MULTIPLE = 128
log = logging.getLogger(__name__)


def choose_sizes(setup: Setup) -> None:
    """Gives the setup's config a value for each key that its automatic_sizes names."""
    if not (keys := setup.config.automatic_sizes):
        return
    chosen: dict[str, Any]
    if setup.resumed_keys:
        chosen = {key: setup.resumed_keys[key] for key in keys}
        reason = "the run has used that so far"
    else:
        chosen, reason = _from_examples(setup)
    setup.config = setup.config.model_copy(update=chosen | {"automatic_sizes": []})
    log.info(f"Chose {' '.join(f'{key}={x:g}' for key, x in chosen.items())}, as {reason}")


def _from_examples(setup: Setup) -> tuple[dict[str, Any], str]:
    c = setup.config
    most = _longest_row(setup) if "max_target_length" in c.automatic_sizes else c.max_target_length
    splits: list[Split] = (
        ["train", "eval"] if data_keys.evaluates(c) and c.eval_files else ["train"]
    )
    found = [Examples(setup, split).lengths(most) for split in splits]
    if not len(found[0]):  # Opening the data says why.
        return {key: getattr(c, key) for key in c.automatic_sizes}, "there are no examples"
    longest, mean = int(np.concatenate(found).max()), np.minimum(found[0], most).mean()
    length = most
    if "max_target_length" in c.automatic_sizes:
        filled = min(_PACKED_LENGTH, _EXAMPLES_IN_A_STEP * mean) if c.packing else 0
        length = min(most, _MULTIPLE * math.ceil(max(longest, filled) / _MULTIPLE))
    sizes = {"max_target_length": length, "per_device_batch_size": float(_rows(c, length, mean))}
    reason = f"the examples have {mean:,.0f} tokens on average, and {longest:,} at most"
    return {key: sizes[key] for key in c.automatic_sizes}, reason


def _longest_row(setup: Setup) -> int:
    context = setup.weights.longest_position(0) if setup.config.load_parameters_path else 0
    return min(context or _MAX_TOKENS, _MAX_TOKENS)


def _rows(c: Config, length: int, mean_length: float) -> int:
    """Returns the rows of one device's microbatch."""
    if c.global_batch_size:  # Any count of devices that divides it then gives the same run.
        return 1
    wanted = _EXAMPLES_IN_A_STEP * (mean_length / length if c.packing else 1)
    return max(1, min(round(wanted), _MAX_TOKENS // length))
