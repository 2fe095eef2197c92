"""A model family in one file, with layers of its own, and no change to shared code."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.inference.capacity import Capacity
from maxtext.inference.continuing import ContinuingEngine
from maxtext.inference.decoder import Decoder
from maxtext.inference.engine import Drawing, Engine
from maxtext.inference.requests import Request
from maxtext.inference.sampling import Sampler
from maxtext.models import families
from maxtext.models.config import BlockConfig, DecoderConfig, Group, Names
from maxtext.models.families import llama2
from maxtext.models.family import Family
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.attention import AttentionConfig
from maxtext.models.layers.base import LayerConfig, MixerConfig
from maxtext.models.layers.dense import Dense
from maxtext.models.layers.mlp import MlpConfig
from maxtext.models.layers.norm import NormConfig
from maxtext.models.layers.paging import Chunk
from maxtext.models.layers.rope import RopeConfig
from tests import helpers
from tests import huggingface as hf


class Pooling(nnx.Module):
    """Projects the mean of a token and its ancestors."""

    def __init__(self, width, options):
        self.project = Dense({"embed": width}, {"mlp": width}, options)

    def __call__(self, x, context):
        i, j = jnp.arange(x.shape[1])[:, None], jnp.arange(x.shape[1])
        sees = (j <= i) & (i < context.mask[:, None])
        return self.project(sees / sees.sum(-1, keepdims=True) @ x), {}

    def decode(self, x, context, cache, layer):
        """The cache is a recurrent state: the sum of each row so far."""
        place, positions = context.place, context.positions.ravel()
        is_chunk = isinstance(place, Chunk)
        rows = place.rows if is_chunk else jnp.where(place.active, jnp.arange(len(x)), -1)

        def add(sums, token):
            row, position, value = token
            total = jnp.where(position > 0, sums[row], 0) + value
            return jnp.where(row >= 0, sums.at[row].set(total), sums), total / (position + 1)

        sums, means = jax.lax.scan(add, cache[layer], (rows, positions, x.reshape(len(rows), -1)))
        return self.project(means.reshape(x.shape)), cache.at[layer].set(sums)


@dataclasses.dataclass(frozen=True)
class PoolingConfig(MixerConfig):
    def build(self, width, options):
        return Pooling(width, options)

    def multiply_adds(self, width, length):
        return width * (width + length / 2)

    def cache_shapes(self, width, options, size, dtype):
        whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
        return jax.ShapeDtypeStruct((size.layers, size.rows, width), dtype, sharding=whole)

    def fork(self, cache, forks):
        return cache.at[:, forks.target_rows].set(cache[:, forks.source_rows])


class Penalised(nnx.Module):
    """One projection, whose mean square is an auxiliary loss."""

    def __init__(self, width, options):
        self.project = Dense({"embed": width}, {"mlp": width}, options)

    def __call__(self, x, context):
        y = self.project(x)
        return y, {"size_loss": 0.1 * jnp.square(y).mean((1, 2))}


@dataclasses.dataclass(frozen=True)
class PenalisedConfig(LayerConfig):
    def build(self, width, options):
        return Penalised(width, options)

    def multiply_adds(self, width, length):
        return width * width


def decoder(a):
    """One block like Llama's, then a cycle of a windowed block and one with our own layers."""
    norm, mlp = (
        NormConfig(a.normalization_layer_epsilon),
        MlpConfig(a.mlp_width, ("silu", "linear")),
    )
    whole = AttentionConfig(a.heads, a.kv_heads, a.head_dim, RopeConfig(1, 10_000))
    local = dataclasses.replace(whole, rope=RopeConfig(1, 100), window=4)
    sandwiched = Names("self_attention", "pre_self_attention_layer_norm", post_norm="after")
    cycle = (
        BlockConfig(local, mlp, norm, mixer_names=sandwiched),
        BlockConfig(PoolingConfig(), PenalisedConfig(), norm, Names("pool", "before")),
    )
    first = Group("first", (BlockConfig(whole, mlp, norm),), 1)
    return DecoderConfig((first, Group("layers", cycle, a.layers // 2)), norm)


class ToyFormat(llama2.LlamaFormat):
    model_type, class_name = "toy", "ToyForCausalLM"
    tensors = llama2.LlamaFormat.tensors | {
        "after/scale": llama2.LAYER + "after.weight",
        "before/scale": llama2.LAYER + "before.weight",
        "pool/project/kernel": llama2.LAYER + "pool.weight",
        "mlp/project/kernel": llama2.LAYER + "mlp.weight",
    }


TOY = "decoder_block=toy", "base_num_decoder_layers=5", "checkpoint_period=1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with families.added({"toy": Family(decoder, ToyFormat())}):
        yield helpers.Run(tmp_path_factory.mktemp("toy")).train(*TOY)


def test_it_learns_and_its_auxiliary_loss_is_reported_and_minimised(run):
    losses, own, auxiliary = (run.values(f"learning/{x}") for x in ("loss", "lm_loss", "size_loss"))
    assert own[-1] < own[0] - 0.5
    assert auxiliary[0] == pytest.approx(2 * 0.1, rel=0.2)  # Two such layers, at variance 1.
    np.testing.assert_allclose(losses, np.add(own, auxiliary), rtol=1e-6)


def test_it_resumes_unscanned_under_linen_with_accumulation_on_another_mesh(run, tmp_path):
    other = helpers.Run(tmp_path)
    shutil.copytree(run.items(1).parent, other.items(1).parent)
    mesh = "ici_tensor_parallelism=2", "per_device_batch_size=0.5", "global_batch_size=8"
    other.train(*TOY, *mesh, "enable_nnx=False", "scan_layers=False", "remat_policy=none")
    for key in "learning/loss", "learning/size_loss", "learning/raw_grad_norm":
        np.testing.assert_allclose(other.values(key), run.values(key)[2:], rtol=2e-5, err_msg=key)


def test_its_export_loads_under_linen_and_gives_the_logits_that_its_checkpoint_decodes(
    run, tmp_path
):
    """Its recurrent state is forked, waits for a row, moves to another, and shares no prefix."""
    prompts = [*range(3, 70)], [*range(3, 69), 9], [5]
    requests = list(map(Request, prompts, (3, 2, 9), (3, 1, 1)))

    def decoded(model, params):
        decoder, capacity = Decoder(model), Capacity.for_requests(requests, 2, False)
        engine = Engine(decoder, decoder.prepare(params), capacity, Drawing(Sampler(1.0)))
        return engine.generate(requests)

    answers, exported = (
        hf.on_weights(run.items(3), decoded),
        hf.export(run.items(3), tmp_path / "o"),
    )
    rows = [[*own.request.prompt, *own.tokens, *[0] * 72][:72] for own in answers]
    whole = jax.nn.log_softmax(hf.logits(exported, hf.chains(rows), "enable_nnx=False"))
    for logprobs, own in zip(np.asarray(whole), answers, strict=True):
        at = len(own.request.prompt) - 1 + np.arange(own.request.max_new_tokens)
        np.testing.assert_allclose(own.logprobs, logprobs[at, own.tokens], atol=1e-4)


def test_a_chat_extends_its_state_and_starts_anew_where_it_would_go_back(run):
    def decoded(model, params):
        weights = (decoder := Decoder(model)).prepare(params)

        def new_engine():
            return ContinuingEngine(decoder, weights, 64, Drawing())

        engine, start = new_engine(), [*range(3, 13)]
        (first,) = engine.generate([Request(start, 3)])
        for prompt, prefilled in ([*start, *first.tokens, 5], 1), ([*start, 6], 10):
            before, requests = engine.counts.prefilled_tokens, [Request(prompt, 3)]
            (kept,), (fresh,) = engine.generate(requests), new_engine().generate(requests)
            assert engine.counts.prefilled_tokens - before == prefilled
            np.testing.assert_allclose(kept.logprobs, fresh.logprobs, atol=1e-5)

    hf.on_weights(run.items(3), decoded)
