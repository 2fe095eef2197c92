"""The tiled loss and its gradients, against plain formulas on whole logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.data import trees
from maxtext.data.batch import Batch
from maxtext.data.top_k import TEACHER as TEACHER_LOGITS
from maxtext.data.top_k import TopK
from maxtext.jobs.distill import KnowledgeDistillation
from maxtext.jobs.setup import Setup
from maxtext.models.model import Output
from maxtext.training.losses import divergence, tile_size
from maxtext.training.losses.divergence import Blend
from maxtext.training.objectives.base import StepContext
from maxtext.training.objectives.frozen import Frozen
from tests import helpers

VOCAB, RNG = 212, np.random.default_rng(0)
STUDENT = Output(*(RNG.standard_normal(s, np.float32) for s in [(4, 38, 8), (8, VOCAB)]), False)
TEACHER = Output(*(RNG.standard_normal(s, np.float32) for s in [(4, 38, 12), (VOCAB, 12)]), True)
TARGETS = RNG.integers(VOCAB, size=(4, 38), dtype=np.int32)
WEIGHTS = np.float32(np.arange(38) < [[1], [5], [38], [0]]) * RNG.choice(np.float32([1, 0.5]), 38)
BATCH = Batch(None, None, None, TARGETS, WEIGHTS)
MESHES = [(1, 1, 1, 1), (1, 2, 2, 2)]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tile_size, "TILE_LOGITS", 2000)


def kl(teacher, student):
    log_p, log_q = jax.nn.log_softmax(teacher), jax.nn.log_softmax(student)
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def cross_entropy(logits, targets):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]


def dense(student, temperature, buckets=lambda x: x):
    own, theirs = helpers.logits(student), helpers.logits(TEACHER)
    soft = kl(buckets(theirs / temperature), buckets(own / temperature))
    hard = cross_entropy(own, TARGETS)
    losses = {
        "loss": 0.7 * temperature**2 * soft + 0.3 * hard + 0.01 * jax.nn.logsumexp(own, -1) ** 2,
        "kl_div_at_T": soft,
        "kl_div_T1": kl(buckets(theirs), buckets(own)),
        "hard_loss": hard,
    }
    return {name: (WEIGHTS * x).sum() for name, x in losses.items()}


def assert_same(ours, theirs):
    def run(sums):
        grad = jax.grad(lambda x: ((found := sums(x))["loss"], found), has_aux=True)
        return jax.jit(grad)(STUDENT)

    (gradient, sums), (expected_gradient, expected) = run(ours), run(theirs)
    for name in expected:
        np.testing.assert_allclose(sums[name], expected[name], rtol=1e-5, err_msg=name)
    for a, b in zip(*map(jax.tree.leaves, (gradient, expected_gradient)), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5)


def tiled(teacher, batch, temperature):
    blend = Blend(0.7, None if temperature == 1 else temperature, 0.01)
    return lambda student: divergence.summed_loss(student, teacher, batch, blend)


def stored(count):
    return jax.device_get(jax.jit(divergence.top_k, static_argnums=2)(TEACHER, TARGETS, count))


@pytest.mark.parametrize("shape", MESHES)
@pytest.mark.parametrize("temperature", [1, 2.5])
def test_online_and_the_whole_vocabulary_offline(shape, temperature):
    with jax.set_mesh(helpers.mesh(*shape)):
        for teacher, batch in (
            (TEACHER, BATCH),
            (None, BATCH.replace(extras={TEACHER_LOGITS: stored(VOCAB)})),
        ):
            assert_same(tiled(teacher, batch, temperature), lambda x: dense(x, temperature))


@pytest.mark.parametrize("shape", MESHES)
@pytest.mark.parametrize("with_tail", [True, False], ids=["ours", "MaxText's"])
def test_the_top_k_with_minus_infinity_on_padding(shape, with_tail):
    ids = np.argsort(-helpers.logits(TEACHER), -1)

    def buckets(logits):
        ranked = jnp.take_along_axis(logits, ids, -1)
        rest = jax.nn.logsumexp(ranked[..., 9:], -1, keepdims=True)
        return jnp.concatenate([ranked[..., :9], rest][: 1 + with_tail], -1)

    with jax.set_mesh(helpers.mesh(*shape)):
        top = stored(9) if with_tail else TopK(*stored(9)[:2])
        np.testing.assert_array_equal(top.ids, ids[..., :9])
        ragged = jax.tree.map(lambda x: np.where(WEIGHTS[..., None] > 0, x, -np.inf), top)
        batch = BATCH.replace(extras={TEACHER_LOGITS: ragged._replace(ids=top.ids)})
        assert_same(tiled(None, batch, 2), lambda x: dense(x, 2, buckets))


@pytest.mark.parametrize("temperature", [0.3, 0.8, 1.2, 2.5, 20])
def test_the_tail_between_its_stored_temperatures_is_near(temperature):
    with jax.set_mesh(helpers.mesh()):
        tail = stored(9).tail.reshape(TARGETS.size, -1)
    rest = np.sort(helpers.logits(TEACHER), -1)[..., :-9].reshape(len(tail), -1)
    exact = jax.nn.logsumexp(rest / temperature, 1, keepdims=True)
    error = divergence._tail_at(tail, VOCAB - 9, 1 / temperature) - exact
    assert np.abs(error).mean() < 0.1


@pytest.mark.parametrize(
    "keys",
    [
        "distill_feature_loss_type=cosine enable_nnx=False",
        "distill_feature_loss_type=l2 distill_layer_indices=[1] scan_layers=False",
    ],
)
def test_the_feature_loss_on_a_tree_and_the_schedules(keys):
    ramps = "distill_beta=2", "distill_beta_end=1", "distill_beta_schedule=linear"
    ramps += "distill_alpha_end=0", "distill_alpha_schedule=cosine"
    config, tokens = helpers.config(*keys.split(), *ramps), np.arange(8, dtype=np.int32)
    batch = trees.pack_forests([[trees.forest(tokens, np.int32([-1, 0, 1, 1, 3, 0, 5, 5]))]], 12)
    with jax.set_mesh(mesh := helpers.mesh()):
        model = helpers.model(*keys.split())
        params, frozen = (model.initial_params(seed, mesh) for seed in (0, 1))
        objective = KnowledgeDistillation().objective(
            Setup(config), model, {"teacher": Frozen("teacher", model, dict)}
        )

        def ours(params):
            return objective(params, batch, StepContext(None, 0.25, {"teacher": frozen})).loss

        def plain(params):
            layers = config.distill_layer_indices or [0, 1]
            (own, _, a, _), (theirs, _, b, _) = (
                model.forward(x, batch, None, layers) for x in (params, frozen)
            )
            a, b, own = jnp.stack(a), jnp.stack(b), helpers.logits(own)
            distance = 1 - (a * b).sum(-1) / jnp.sqrt((a * a).sum(-1) * (b * b).sum(-1))
            distance = ((a - b) ** 2).mean(-1) if "l2" in keys else distance
            alpha = 0.5 * (1 + np.cos(np.pi / 4)) / 2
            losses = alpha * kl(helpers.logits(theirs), own)
            losses += (1 - alpha) * cross_entropy(own, batch.targets)
            return (batch.weights * (losses + 1.75 * distance.mean(0)[0, batch.sources])).sum()

        results = [jax.jit(jax.value_and_grad(loss))(params) for loss in (ours, plain)]
    for a, b in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5)
