"""Chooses the shapes of the batches of `dpo` and `rl`, whose steps count pairs or prompts."""

import math
from typing import Any

from jax.sharding import Mesh

from maxtext.configs.schema import Config
from maxtext.parallel.axes import ROWS

# The multiple of a row's length, and the lengths from one to its double. Padding costs a CPU more
# than compiling does, and an accelerator less.
_ON_A_CPU, _ON_ACCELERATORS = (64, 4), (512, 2)


def rows_for(c: Config, mesh: Mesh, groups: int, microbatches: int) -> int:
    """Returns the rows of a step: one for each device in a microbatch, or else for each group."""
    least = microbatches * math.prod(mesh.shape[axis] for axis in ROWS)
    return least if c.packing else groups + -groups % least


def lengths(c: Config, mesh: Mesh) -> dict[str, Any]:
    """Returns the fields of an `AnswerLayout` that say which lengths its rows may have."""
    is_cpu = mesh.devices.flat[0].platform == "cpu"
    multiple, in_an_octave = _ON_A_CPU if is_cpu else _ON_ACCELERATORS
    return {
        "multiple": math.lcm(multiple, 2 * mesh.shape["context"]),
        # A stored step has one shape.
        "lengths_in_an_octave": 0 if c.compiled_trainstep_file else in_an_octave,
    }
