"""Gradients that each replica accumulates by itself are those of the whole batch."""

import numpy as np
import pytest

from tests import helpers
from tests.gradients import gradients


@pytest.mark.parametrize(
    "keys",
    ["lora.enable_lora=True lora.lora_rank=2", helpers.slow("logits_via_embedding=True")],
)
def test_on_trees_with_dropout_and_a_loss_of_its_own(keys):
    split = gradients(keys, 2, data=2, fsdp=2, tensor=2)
    for ours, whole in zip(split, gradients(keys, 1), strict=True):
        np.testing.assert_allclose(ours, whole, atol=2e-5 * np.abs(whole).max())


@pytest.mark.slow
def test_with_quantised_matmuls_they_stay_near():
    split = gradients("quantization=int8", 2, data=2)
    for ours, whole in zip(split, gradients("quantization=int8", 4), strict=True):
        assert np.linalg.norm(ours - whole) < 0.05 * np.linalg.norm(whole)
