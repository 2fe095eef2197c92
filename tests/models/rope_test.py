"""Rotary embeddings: the tables against transformers', and the keys in both directions."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.configs import loader, rules
from maxtext.errors import UserError
from maxtext.models.families import _rope
from maxtext.models.layers import rope
from tests import huggingface as hf

CASES = list(map(json.loads, (hf.ROOT / "rope_cases.jsonl").read_text().splitlines()))
DEFAULTS = loader.load([]).config


def keys_of(settings):
    return DEFAULTS.model_copy(update=_rope.read_settings(settings))


@pytest.mark.parametrize("case", CASES)
def test_the_tables_are_those_of_transformers(case):
    config = _rope.from_keys(keys_of(case["settings"]))
    tables = rope.rotation(config, 16, jnp.ones((1, 1), jnp.int32))
    np.testing.assert_allclose(
        np.arctan2(tables.sin, tables.cos).ravel(), case["frequencies"], rtol=1e-5
    )
    np.testing.assert_allclose(np.hypot(tables.sin, tables.cos), case["magnitude"], rtol=1e-6)
    assert not tables.interleaved


@pytest.mark.parametrize("case", CASES)
def test_written_settings_give_the_same_embedding(case):
    keys = keys_of(case["settings"])
    assert _rope.from_keys(keys_of(_rope.write_settings(keys, 8))) == _rope.from_keys(keys)


def test_yarn_can_be_added_to_weights_from_hugging_face_and_keeps_their_pairs():
    keys = [f"load_parameters_path={hf.QWEN3}", "rope_type=yarn", "rope_factor=4"]
    found = _rope.from_keys(loader.load(keys).config)
    assert (found.scaling.factor, found.interleaved) == (4, False)
    with pytest.raises(UserError, match=r"rope_interleave=.*would misread"):
        loader.load([*keys, "rope_interleave=True"])


def test_yarn_has_maxtexts_defaults():
    found = _rope.from_keys(loader.load(["rope_type=yarn"]).config)
    assert found == rope.RopeConfig(1, 10_000, True, rope.YarnScaling(40, 4096, 32, 1, True), 1)


@pytest.mark.parametrize(
    "chosen",
    [
        "rope_type=default",
        "rope_scaling=linear",
        "rope_scaling=llama3",
        "rope_type=llama3.1",
        "rope_type=yarn",
    ],
)
def test_a_key_is_named_as_unused_exactly_if_it_changes_nothing(chosen):
    config = loader.load([chosen]).config
    names = [name for name in type(config).model_fields if name.startswith(("rope_", "beta_"))]
    for name in {*names, "original_max_position_embeddings"} - {"rope_type", "rope_scaling"}:
        old = getattr(config, name)
        other = config.model_copy(
            update={name: not old if isinstance(old, bool) else 2 * (old or 1)}
        )
        acts = _rope.from_keys(other) != _rope.from_keys(config) or any(other.conflicts())
        assert acts != (name in rules.idle_keys(other)), name


def test_what_is_unused_depends_on_the_family_too():
    assert "rope_type" in rules.idle_keys(loader.load(["decoder_block=gpt3"]).config)
    latent = loader.load(["model_name=deepseek3-tiny", "rope_type=default"]).config
    assert {"rope_factor", "beta_fast"} & rules.idle_keys(latent).keys() == {"beta_fast"}


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"type": "longrope"}, "rope_type='longrope' is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5 is not supported"),
        ({"type": "yarn", "factor": 2, "beta_fast": "32"}, "beta_fast='32' must be a number"),
        ({"type": "yarn", "factor": 2, "rope_theta": 1}, "rope_theta=1 must be above 1"),
        ({"type": "llama3", "factor": 2, "low_freq_factor": 4}, "must be below high_freq_factor"),
    ],
)
def test_bad_settings_are_refused_by_name(scaling, message):
    with pytest.raises(ValueError, match=message):
        keys_of({"rope_scaling": scaling, "max_position_embeddings": 64})
