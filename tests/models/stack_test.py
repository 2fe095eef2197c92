"""Which of Flax's APIs runs the stack. Both give the same numbers, so only watching can tell."""

import jax
import pytest
from flax import linen as nn

from maxtext.models import nnx_stack
from tests import helpers


@pytest.mark.parametrize("scan", [True, False])
@pytest.mark.parametrize("key", ["", "enable_nnx", "pure_nnx", "pure_nnx_decoder"])
def test_the_step_runs_its_blocks_under_the_api_that_was_asked_for(key, scan, monkeypatch):
    linen_calls, nnx_calls, run_block = set(), [], nnx_stack._run_block

    def watch_linen(method, args, kwargs, context):
        if context.method_name == "__call__":
            linen_calls.add(type(context.module).__name__)
        return method(*args, **kwargs)

    def watch_nnx(*arguments):
        nnx_calls.append(1)
        return run_block(*arguments)

    monkeypatch.setattr(nnx_stack, "_run_block", watch_nnx)
    keys = [f"scan_layers={scan}", *([f"{key}=False"] if key else [])]
    with helpers.job(*keys) as job, nn.intercept_methods(watch_linen):
        jax.eval_shape(
            job.model.output, job.model.abstract_params(job.mesh), job.loader.abstract_batch()
        )
    if key:
        assert linen_calls == {"Cycle", "ToLinen"}
        assert not nnx_calls
    else:
        assert nnx_calls and not linen_calls
