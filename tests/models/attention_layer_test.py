"""The attention layer's settings, against the formulas in float64."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from maxtext.models.block import declared_weights
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.attention import AttentionConfig
from maxtext.models.layers.base import Context, LayerOptions
from maxtext.models.layers.dropout import Dropout
from maxtext.models.layers.latent_attention import LatentAttentionConfig
from maxtext.models.layers.norm import NormConfig
from maxtext.models.layers.rope import RopeConfig
from maxtext_kernels import masks, selection
from tests import helpers
from tests.kernels.forests import path_to, random_parents

WIDTH, LENGTH = 12, 80
PLAIN = AttentionConfig(heads=4, kv_heads=2, head_size=8)


def output(config, weights, x, context):
    layer = config.build(WIDTH, LayerOptions())
    nnx.update(layer, weights)
    return layer(x, config.prepare(context))[0]


def by_paths(config, weights, x, parents):
    """Each token attends to its own path, alone."""
    q, k, v = (
        np.einsum("te,ehd->thd", np.float64(x), weights[name]["kernel"])
        for name in ("query", "key", "value")
    )
    k, v = (y.repeat(config.heads // config.kv_heads, 1) for y in (k, v))
    scale = 1 if config.folded_scale else config.scale or config.head_size**-0.5
    out = []
    for token in range(len(x)):
        seen = path_to(parents, token)[-config.window :]
        scores = np.einsum("hd,shd->sh", q[token], k[seen]) * scale
        if config.soft_cap:
            scores = config.soft_cap * np.tanh(scores / config.soft_cap)
        total = np.exp(scores).sum(0) + (np.exp(weights["sinks"]) if config.sinks else 0)
        out.append(np.einsum("sh,shd->hd", np.exp(scores) / total, v[seen]))
    return np.einsum("thd,hde->te", out, weights["out"]["kernel"])


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"scale": 0.2, "soft_cap": 1.5}, {}),
        ({"scale": 0.2, "folded_scale": True, "sinks": True}, {"tensor": 2}),
        ({"window": 5, "soft_cap": 1.5, "sinks": True}, {"context": 2}),  # By heads.
        ({"window": 5, "heads": 1, "kv_heads": 1}, {"context": 2}),  # By queries.
    ],
)
def test_a_forest_gives_what_its_paths_give(settings, shape):
    rng, config = np.random.default_rng(0), dataclasses.replace(PLAIN, **settings)
    parents = random_parents(rng, LENGTH, 0.1)
    mask = masks.tree(parents[None])
    depths = masks.depths(mask)
    context = Context(depths, mask, depths >= 0, Dropout(None, 0))
    x = rng.standard_normal((1, LENGTH, WIDTH), np.float32)

    with jax.set_mesh(helpers.mesh(**shape)):
        declared = declared_weights(config.build(WIDTH, LayerOptions()))
        weights = jax.tree.map(lambda w: rng.standard_normal(w.shape, np.float32) / 2, declared)
        (ours,) = jax.jit(functools.partial(output, config))(weights, x, context)
    np.testing.assert_allclose(ours, by_paths(config, weights, x[0], parents), atol=5e-5)


def test_a_folded_scale_starts_in_the_query_kernel():
    def spread(**settings):
        layer = dataclasses.replace(PLAIN, **settings).build(WIDTH, LayerOptions())
        return declared_weights(layer)["query"]["kernel"].std

    assert spread(scale=0.25) == spread()
    assert spread(scale=0.25, folded_scale=True) == pytest.approx(spread() / 4)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        dataclasses.replace(PLAIN, window=LENGTH, soft_cap=2.0),
        dataclasses.replace(PLAIN, window=5),
        dataclasses.replace(PLAIN, sinks=True),
        *(
            LatentAttentionConfig(2, 0, 8, 4, 4, size, RopeConfig(1, 100), NormConfig(1e-6), 1.0)
            for size in (6, 10)
        ),
    ],
    ids=["a cap", "a window", "sinks", "narrow values", "wide values"],
)
def test_a_mixer_declares_what_it_asks_of_the_op(config, is_causal, monkeypatch):
    asked = []
    monkeypatch.setattr(selection, "choose", lambda problem, _: asked.append(problem) or "cpu")
    mask = masks.causal(1, LENGTH)
    context = Context(masks.depths(mask), mask, mask > 0, Dropout(None, 0), is_causal=is_causal)
    with jax.set_mesh(helpers.mesh()):
        declared = declared_weights(config.build(WIDTH, LayerOptions()))
        weights = jax.tree.map(lambda w: np.zeros(w.shape, np.float32), declared)
        x = np.zeros((1, LENGTH, WIDTH), np.float32)
        jax.eval_shape(functools.partial(output, config), weights, x, context)
    assert asked == [config.attention_problem(1, LENGTH, "float32", is_causal)]
