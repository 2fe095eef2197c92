"""The kernels and the whole sharded step as programs for hardware that is not here."""

import functools
import re

import jax

from maxtext.inference import programs
from maxtext.inference.decoder import Chunk, Decoder
from maxtext.inference.sampling import Sampler
from maxtext.runtime import hardware
from maxtext_kernels import attention
from tests import helpers

LENGTH = 1100  # No other dimension is near it, and no tile divides it.
STEP = [
    *("base_emb_dim=256", "head_dim=128", f"max_target_length={LENGTH}", "dtype=bfloat16"),
    *("ici_tensor_parallelism=2", "ici_context_parallelism=2", "gradient_accumulation_steps=2"),
]
# A published model of each family, with its own widths, and only so deep as to have every layer.
FAMILIES = {
    "gpt2": "decoder_block=gpt2 base_emb_dim=768 base_mlp_dim=3072 base_num_query_heads=12 "
    "base_num_kv_heads=12 head_dim=64 mlp_activations=[gelu] trainable_position_size=2048",
    "gemma": "model_name=gemma-2b",
    "gemma2": "model_name=gemma2-2b sliding_window_size=512 base_num_decoder_layers=1",
    "gemma3": "model_name=gemma3-4b layer_types=[sliding_attention,full_attention]",
    "mixtral": "model_name=mixtral-8x7b",
    "qwen3_moe": "model_name=qwen3-30b-a3b ici_tensor_parallelism=2",
    "granite_moe": "decoder_block=granite_moe base_emb_dim=1024 base_mlp_dim=512 head_dim=64 "
    "base_num_query_heads=16 base_num_kv_heads=8 num_experts=32 num_experts_per_tok=8 "
    "embedding_multiplier=12 residual_multiplier=0.22 logits_scaling=6",
    "deepseek": "model_name=deepseek3-671b first_num_dense_layers=1 ici_expert_parallelism=8",
    "gpt_oss": "model_name=gpt-oss-20b",
    "qwen3_5": "model_name=qwen3.5-35b-a3b inhomogeneous_layer_cycle_interval=2",
}


def family_keys(name):
    rows = "dataset_type=synthetic", "per_device_batch_size=1", "max_target_length=2048"
    return [*rows, "base_num_decoder_layers=2", "dtype=bfloat16", *FAMILIES[name].split()]


# The head size and the settings of real models' layers.
LAYERS = {
    "Gemma 2 9B": (256, {"soft_cap": 50.0, "window": 512}),
    "Gemma 2 27B": (128, {"soft_cap": 50.0, "window": 512}),
    "gpt-oss": (64, {"window": 128}),
    "DeepSeek": (192, {"value_size": 128}),
}


def traced_passes(mesh, size, dtype, backend="auto", length=LENGTH, value_size=None, **settings):
    heads = (8, size), (2, size), (2, value_size or size)
    operands = (jax.ShapeDtypeStruct((2, length, *head), dtype) for head in heads)

    def both_passes(q, k, v, mask, depths, offset):
        op = functools.partial(attention, mask=mask, offset=offset, backend=backend, **settings)
        op = functools.partial(op, depths=depths if "window" in settings else None)
        out, backward = jax.vjp(op, q, k, v)
        return backward(out)

    masking = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((2, length), (2, length), (2,)))
    program = jax.jit(both_passes, in_shardings=jax.NamedSharding(mesh, jax.P()))
    return program.trace(*operands, *masking)


def passes(topology, size, dtype, length=LENGTH, **settings):
    with jax.set_mesh(
        mesh := jax.sharding.Mesh(hardware.compile_only_devices(topology, 1)[:1], "one")
    ):
        return compiled(traced_passes(mesh, size, dtype, length=length, **settings).lower())


def step(topology, api):
    with helpers.job(*api, *STEP, f"compile_topology={topology}") as job:
        return compiled(job.lower(job.abstract_state()))


def traced_decoding(model, mesh, rows=16, pages=256):
    """The engine's loop, and the bytes of its cache on each device."""

    def whole(*shape, dtype="int32"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    decoder, sampler = Decoder(model), Sampler(temperature=0.7, top_p=0.9)
    weights = jax.eval_shape(decoder.prepare, model.abstract_params(mesh))
    state = programs.Rows(*[whole(rows)] * 3, whole(rows, dtype="uint32"), whole(rows, 8))
    arrays = weights, decoder.abstract_cache(pages, rows), state, whole(), whole()
    return programs.decode.trace(decoder, sampler, (2,), *arrays), decoder.cache_bytes(pages, rows)


def traced_decoder(mesh, *keys, rows=8):
    """A prefill, a fork and a step as one program on live weights; and the bytes of its cache."""
    decoder = Decoder(helpers.model(*STEP, "base_num_decoder_layers=8", *keys))
    weights = decoder.prepare(decoder.model.abstract_params(mesh))

    def ids(*shape):
        return jax.ShapeDtypeStruct(shape, "int32", sharding=jax.NamedSharding(mesh, jax.P()))

    def decode(weights, cache, chunk, forks, rows, tables):
        cache = decoder.fork(decoder.prefill(weights, cache, chunk)[1], *forks)
        hidden, cache = decoder.step(weights, cache, rows[0], rows[1], tables, rows[2] > 0)
        return decoder.logits(weights, hidden), cache

    arguments = Chunk(*[ids(256)] * 4, ids(16)), ids(4, 8), ids(3, 8), ids(8, 16)
    program = jax.jit(decode, donate_argnums=1)
    cache = decoder.abstract_cache(4096, rows)
    return program.trace(weights, cache, *arguments), decoder.cache_bytes(4096, rows)


def compiled(lowered, options=None):
    """The program's text before and after compiling, if it has no length x length buffer."""
    text = lowered.compile(options).as_text()
    for shape in set(re.findall(r"\[([\d,]+)\]", text)):
        long = [n for n in map(int, filter(None, shape.split(","))) if n >= LENGTH]
        assert len(long) < 2, shape
    return lowered.as_text(), text


def gibibytes(report, name):
    number, unit = re.search(rf"{name} +([\d.,]+) ([MG])iB", report).groups()
    return float(number.replace(",", "")) / (1024 if unit == "M" else 1)
