"""The attention layer's settings, against the formulas in float64."""

import dataclasses

import jax
import numpy as np
import pytest

from maxtext.models.block import declared_weights
from maxtext.models.flax_nnx import nnx
from maxtext.models.layers.attention import AttentionConfig
from maxtext.models.layers.base import Context, LayerOptions
from maxtext.models.layers.dropout import Dropout
from maxtext_kernels import masks
from tests import helpers
from tests.kernels.forests import path_to, random_parents

WIDTH, LENGTH = 12, 80
PLAIN = AttentionConfig(heads=4, kv_heads=2, head_size=8)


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

    def run(weights, x, context):
        layer = config.build(WIDTH, LayerOptions())
        nnx.update(layer, weights)
        return layer(x, config.prepare(context))[0]

    with jax.set_mesh(helpers.mesh(**shape)):
        declared = declared_weights(config.build(WIDTH, LayerOptions()))
        weights = jax.tree.map(lambda w: rng.standard_normal(w.shape, np.float32) / 2, declared)
        (ours,) = jax.jit(run)(weights, x, context)
    np.testing.assert_allclose(ours, by_paths(config, weights, x[0], parents), atol=5e-5)


def test_a_folded_scale_starts_in_the_query_kernel():
    def spread(**settings):
        layer = dataclasses.replace(PLAIN, **settings).build(WIDTH, LayerOptions())
        return declared_weights(layer)["query"]["kernel"].std

    assert spread(scale=0.25) == spread()
    assert spread(scale=0.25, folded_scale=True) == pytest.approx(spread() / 4)
