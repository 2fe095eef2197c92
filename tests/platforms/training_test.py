"""A run on each backend, under each API, is the run on the dense reference."""

import numpy as np
import pytest

from tests import corpora, helpers
from tests.platforms.platforms import slow_if_interpreted


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    data = corpora.write(tmp_path_factory.mktemp("data") / "a.jsonl", corpora.texts(200, longest=9))
    return [
        *("dataset_type=files", f"train_files={data}", "enable_checkpointing=False", "steps=2"),
        *("dtype=bfloat16", "head_dim=64", "base_num_query_heads=1", "base_num_kv_heads=1"),
        *("base_num_decoder_layers=1", "max_target_length=96"),
    ]


@pytest.fixture(scope="module")
def dense(common, tmp_path_factory):
    return helpers.Run(tmp_path_factory.mktemp("dense")).train(*common, "attention=dot_product")


@slow_if_interpreted
@pytest.mark.parametrize("api", ["nnx", helpers.slow("linen")])
def test_the_same_run(backend, api, common, dense, tmp_path):
    run = helpers.Run(tmp_path).train(*common, *helpers.APIS[api], f"attention={backend}")
    assert f"attention: {backend} (" in run.log
    for key, tolerance in {"learning/loss": 1e-3, "learning/raw_grad_norm": 1e-2}.items():
        np.testing.assert_allclose(run.values(key), dense.values(key), rtol=tolerance, err_msg=key)
