"""The table of MaxText's keys."""

import json

import pytest

from maxtext.configs import loader, maxtext_keys, screening
from maxtext.configs.schema import Config
from tests.reference_cases import REFERENCE

TABLE = maxtext_keys.table()
UNUSED = [key for group in TABLE.unused for key in group.keys]
REFUSED = [key for group in TABLE.refused for key in group.names]
DEFAULTS = {
    key: json.loads(value)
    for key, value in (line.split("\t") for line in (REFERENCE / "keys_base.tsv").open())
    if key != "base_config" and "_overrides." not in key
}


def test_each_of_maxtexts_keys_is_of_exactly_one_kind():
    sorted_keys = [*TABLE.acts, *UNUSED, *REFUSED]
    assert len(set(sorted_keys)) == len(sorted_keys)
    assert DEFAULTS.keys() <= set(sorted_keys)
    assert set(sorted_keys) & Config.model_fields.keys() == set(TABLE.acts)


def test_the_tables_defaults_are_maxtexts():
    for key in DEFAULTS.keys() - TABLE.acts:
        value = DEFAULTS[key]
        assert maxtext_keys.is_at_default(
            key, value if isinstance(value, str) else json.dumps(value)
        )


def test_an_unused_key_changes_no_other_and_is_named():
    loaded = loader.load([f"{key}=7777" for key in UNUSED], {})
    assert (loaded.config, loaded.unused) == (loader.defaults(), UNUSED)


def test_a_refused_key_is_named_with_what_to_do_instead():
    for group in TABLE.refused:
        obstacles = screening.screen([f"{key}=7777" for key in group.names], {}).obstacles
        for key, obstacle in zip(group.names, obstacles, strict=True):
            assert obstacle.startswith(f"{key}='7777' is a MaxText option")
            assert group.instead in obstacle


@pytest.mark.parametrize(
    "argument",
    [
        *("enable_single_controller=True", "enable_emergency_checkpoint=True", "use_indexer=1"),
        *("use_multimodal=True", "mtp_num_layers=1", "nope_layer_interval=4"),
        *("abort_on_nan_loss=False", "enable_rampup_batch_size=True", "dense_init_scale=2"),
        "emb_dim=",
    ],
)
def test_what_would_change_results_or_safety_is_refused(argument):
    assert screening.screen([argument], {}).rejected == {argument.partition("=")[0]}
