"""Delta nets through the H100's compiler, which must update their states in place."""

import functools
import re

import jax

from maxtext.jobs.builders import devices
from maxtext_kernels import delta
from tests import helpers
from tests.platforms import compiling

CUBLAS = {"xla_gpu_enable_triton_gemm": False}  # XLA's own matmul kernels are slow to compile.


def on_an_h100():
    return devices.on_mesh(helpers.config("compile_topology=h100-1"), compile_only=True)


def test_the_loops_of_both_passes_copy_no_array_of_all_chunks():
    """That would make the time quadratic. Nothing else has an axis of 641."""
    rows = 2, 641 * 64

    def both_passes(tokens, mask):
        rule = functools.partial(delta.delta_rule, forest=delta.Forest.of_mask(mask), backend="xla")
        outputs, backward = jax.vjp(rule, tokens)
        return backward(outputs)

    shapes = (2, 128), (2, 128), (4, 128), (4,), (4,)
    tokens = delta.Tokens(*(jax.ShapeDtypeStruct((*rows, *own), "float32") for own in shapes))
    with on_an_h100() as mesh:
        program = jax.jit(both_passes, in_shardings=jax.NamedSharding(mesh, jax.P()))
        compiled = program.lower(tokens, jax.ShapeDtypeStruct(rows, "int32")).compile(CUBLAS)
    text = compiled.as_text()
    bodies = [
        text.partition(f"\n%{name} ")[2].partition("\n}")[0]
        for name in re.findall(r"body=%([\w.]+)", text)
    ]
    # The forward pass, the same again for the backward pass, and the backward pass.
    assert len(bodies) == 3 and all("641" in body for body in bodies)
    assert not re.findall(r"\[2,641,\S+ copy\(|%\S*copy\S* = \S+\[2,641,", "".join(bodies))
    of_a_token_and_head = compiled.memory_analysis().temp_size_in_bytes / tokens.rates.size
    assert of_a_token_and_head < 128 * 128  # A state for each token would take four times that.


def test_a_prefill_a_fork_and_a_step_update_the_states_in_place():
    keys = "decoder_block=qwen3_5_dense", "inhomogeneous_layer_cycle_interval=9"  # No attention.
    with on_an_h100() as mesh:
        traced, cache_bytes = compiling.traced_decoder(mesh, *keys, rows=129)
        sizes = traced.lower().compile(CUBLAS).memory_analysis()
    assert sizes.alias_size_in_bytes == cache_bytes
    assert sizes.temp_size_in_bytes < cache_bytes / 8  # That is one layer's states.
