"""A single CPU has kernels and a scan of its own. They give what XLA gives on two devices."""

import re

import jax
import numpy as np
import pytest

from maxtext.models import params as trees
from maxtext.training.losses import cross_entropy
from tests import helpers

LORA = "lora.enable_lora=True", "lora.lora_rank=3"
MIXTURE = "decoder_block=mixtral", "num_experts=4", "num_experts_per_tok=2"


def loss_and_gradients(mesh, *keys):
    with helpers.job("per_device_batch_size=1") as job:
        (batch,) = jax.device_get(list(job.loader.batches(0, 1)))
    with jax.set_mesh(mesh):
        model = helpers.model("base_num_decoder_layers=3", *keys)
        # lora_b starts at zero, which would hide lora_a's gradient.
        params = jax.tree.map(lambda x: x + 0.01, model.initial_params(0, mesh))

        def loss(params):
            output = model.output(params, batch)
            sums = cross_entropy.summed_loss(output, batch.targets, batch.weights, 0.01)
            return sums["loss"] / batch.weights.sum()

        return jax.device_get(jax.jit(jax.value_and_grad(loss))(params))


@pytest.mark.parametrize(
    "keys",
    [
        ("remat_policy=minimal", *LORA),
        ("remat_policy=none", "enable_nnx=False"),
        helpers.slow(("remat_policy=full", "enable_nnx=False", *LORA)),
        helpers.slow(("remat_policy=minimal", *MIXTURE, *LORA)),
        helpers.slow(("decoder_block=qwen3", "logits_via_embedding=True")),
    ],
)
def test_gradients_equal_those_of_xla(keys):
    ours, theirs = (loss_and_gradients(helpers.mesh(data=count), *keys) for count in (1, 2))
    np.testing.assert_allclose(ours[0], theirs[0], rtol=2e-6)
    for path, expected in trees.flatten(theirs[1]).items():
        atol = 2e-5 * np.abs(expected).max()
        np.testing.assert_allclose(trees.subtree(ours[1], path), expected, atol=atol, err_msg=path)


def compiled_step(*keys):
    """The HLO of a step whose MLP is 32 x 88, in 5 layers."""
    sizes = "base_mlp_dim=88", "base_num_decoder_layers=5", "per_device_batch_size=3"
    config = helpers.config(*sizes, "logits_via_embedding=True", *keys)
    with jax.set_mesh(mesh := helpers.mesh()):
        job = helpers.Pretraining().make_job(helpers.Setup(config), mesh)
        return job.lower(job.abstract_state()).compile().as_text()


def test_lora_makes_no_gradient_and_no_copy_of_a_frozen_weight():
    of_a_frozen_weight = r"= f32\[(32,88|88,32|5,32,88|5,88,32|256,32)\]\S* (custom-call|fusion)"
    assert re.search(of_a_frozen_weight, compiled_step())
    assert not re.search(of_a_frozen_weight, compiled_step(*LORA))


@pytest.mark.slow
def test_no_layer_of_experts_is_copied_out_of_its_stack():
    makers = re.findall(
        r"= f32\[4,(?:1,)?(?:32,88|88,32)\]\S* (custom-call|fusion|copy)", compiled_step(*MIXTURE)
    )
    assert makers == ["custom-call"] * 3  # Their gradients.
