"""A step for absent TPUs is planned on another machine, where the package may lie elsewhere."""

import base64
import re
import types

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from maxtext.parallel.mesh import AXES
from maxtext.runtime import ahead_of_time
from tests.platforms import compiling


def lower():
    device, kinds = AbstractDevice("TPU v6 lite", 1, "tpu"), (AxisType.Auto,) * len(AXES)
    mesh = AbstractMesh((1,) * len(AXES), AXES, kinds, abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        return compiling.traced_passes(mesh, 128, "bfloat16").lower(lowering_platforms=("tpu",))


def kernels_with_paths(lowered):
    bodies = re.findall(r"body\\22: *\\22([\w+/=]+)", lowered.as_text())
    return [b"maxtext_kernels/" in base64.b64decode(body) for body in bodies]


def test_the_kernels_of_a_stored_step_hold_no_paths():
    stored = ahead_of_time._lower_without_source_lines(types.SimpleNamespace(lower=lower))
    assert kernels_with_paths(stored) == [False] * 3
