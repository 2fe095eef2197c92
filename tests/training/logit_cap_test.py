"""Every user of the logits applies the model's cap and multipliers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.data.batch import Batch, pack_chains
from maxtext.inference.decoder import Decoder
from maxtext.models import params as paths
from maxtext.models.model import Model, Output
from maxtext.training.losses import cross_entropy, divergence, tile_size
from maxtext.training.losses.logprobs import token_logprobs
from tests import helpers

VOCAB, RNG = 52, np.random.default_rng(0)
STUDENT = Output(*(RNG.standard_normal(s, np.float32) for s in [(2, 9, 8), (8, VOCAB)]), False, 2.0)
TEACHER = Output(*(RNG.standard_normal(s, np.float32) for s in [(2, 9, 6), (VOCAB, 6)]), True, 3.5)
TARGETS = RNG.integers(VOCAB, size=(2, 9), dtype=np.int32)
WEIGHTS = RNG.choice(np.float32([0, 1, -0.5]), (2, 9))


def whole(student):
    own, theirs = helpers.logits(student), helpers.logits(TEACHER)
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(own), TARGETS[..., None], -1)[..., 0]
    z_loss = 0.01 * jax.nn.logsumexp(own, -1) ** 2
    log_p, log_q = jax.nn.log_softmax(theirs / 2), jax.nn.log_softmax(own / 2)
    blended = 0.7 * 4 * (jnp.exp(log_p) * (log_p - log_q)).sum(-1) - 0.3 * logprobs + z_loss
    return jnp.stack([(WEIGHTS * x).sum() for x in (z_loss - logprobs, blended, jnp.sin(logprobs))])


def tiled(student):
    batch, blend = Batch(None, None, None, TARGETS, WEIGHTS), divergence.Blend(0.7, 2, 0.01)
    return [
        cross_entropy.summed_loss(student, TARGETS, WEIGHTS, 0.01)["loss"],
        divergence.summed_loss(student, TEACHER, batch, blend)["loss"],
        (WEIGHTS * jnp.sin(token_logprobs(student, TARGETS))).sum(),
    ]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 2)])
def test_the_losses_and_their_gradients_are_those_of_whole_capped_logits(shape, monkeypatch):
    def with_gradient(losses):
        def total(student):
            each = jnp.asarray(losses(student))
            return each.sum(), each

        return jax.tree.leaves(jax.jit(jax.grad(total, has_aux=True))(STUDENT))

    monkeypatch.setattr(tile_size, "TILE_LOGITS", 300)
    with jax.set_mesh(helpers.mesh(*shape)):
        found = with_gradient(tiled)
        top = jax.jit(divergence.top_k, static_argnums=2)(TEACHER, TARGETS, 3)
    for ours, expected in zip(found, with_gradient(whole), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=2e-5, atol=2e-5)
    np.testing.assert_allclose(top.logits, -np.sort(-helpers.logits(TEACHER))[..., :3], atol=1e-5)


def test_the_multipliers_and_the_cap_in_training_and_in_decoding():
    batch = pack_chains([[np.arange(9)]], 8)
    with jax.set_mesh(mesh := helpers.mesh()):
        plain = helpers.model()
        changes = {"embedding_multiplier": 3.0, "logit_multiplier": 0.7, "logit_cap": 1.5}
        decoder = dataclasses.replace(plain.config.decoder, **changes)
        model = Model(dataclasses.replace(plain.config, decoder=decoder))
        params = plain.initial_params(0, mesh)
        table = {paths.EMBEDDING: 3 * paths.subtree(params, paths.EMBEDDING)}
        products = helpers.logits(jax.jit(plain.output)(paths.merge(params, table), batch))
        output, decoding = jax.jit(model.output)(params, batch), Decoder(model)
        decoded = jax.jit(decoding.logits)(decoding.prepare(params), output.hidden[0])
    expected = 1.5 * np.tanh(0.7 * products / 1.5)
    np.testing.assert_allclose(helpers.logits(output), expected, atol=1e-5)
    np.testing.assert_allclose(decoded, expected[0], atol=1e-5)
