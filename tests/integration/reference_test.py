"""Ours against MaxText's, from its own checkpoints."""

import numpy as np
import pytest

from tests.helpers import slow
from tests.reference_cases import REFERENCE, check_logits, check_trajectory

DEFAULT = REFERENCE / "default_linen_scanned"


def api(nnx):
    return [f"{key}={nnx}" for key in ("enable_nnx", "pure_nnx", "pure_nnx_decoder")]


@pytest.mark.parametrize(
    ("scan", "nnx"), [(True, True), (False, False), slow(True, False), slow(False, True)]
)
@pytest.mark.parametrize(
    "case", ["default_linen_scanned", "default_nnx_unscanned", "llama3_1_tiny", "qwen3_tiny"]
)
def test_logits(case, scan, nnx):
    check_logits(REFERENCE / case, f"scan_layers={scan}", *api(nnx))


def test_logits_through_the_dense_reference():
    check_logits(DEFAULT, "attention=dot_product")


@pytest.mark.parametrize("nnx", [True, slow(False)], ids=["nnx", "linen"])
@pytest.mark.parametrize(
    "name", ["default", "high_lr", "partly_clipped", "accumulate_zloss", "full_state"]
)
def test_trajectory(name, nnx, tmp_path):
    final = check_trajectory(DEFAULT, name, tmp_path, *api(nnx))
    if name == "high_lr":
        expected = np.load(DEFAULT / "trajectory_final_params.npz")
        assert final.keys() == expected.keys()
        for path, value in final.items():
            np.testing.assert_allclose(value, expected[path], atol=5e-4, rtol=0, err_msg=path)


@pytest.mark.parametrize(
    "name", ["muon_wsd", slow("sgd_frozen"), slow("spikes"), "muon_spikes_full_state"]
)
def test_trajectory_of_another_optimizer(name, tmp_path):
    check_trajectory(DEFAULT, name, tmp_path, file="trajectory_optimizers.json")


def test_a_scanned_optimizer_state_continues_unscanned(tmp_path):
    check_trajectory(DEFAULT, "full_state", tmp_path, "scan_layers=False")
