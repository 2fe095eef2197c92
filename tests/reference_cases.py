"""Checks against what MaxText computed: see reference/README.md."""

import json
from pathlib import Path

import jax
import numpy as np
from flax import traverse_util

from maxtext.checkpoints.restore import Checkpoint
from maxtext.configs import loader
from maxtext.data.batch import pack_chains
from maxtext.data.loader import to_devices
from maxtext.jobs.builders.model import model_config
from maxtext.jobs.pretrain import Pretraining
from maxtext.models.model import Model
from maxtext.training.losses.logprobs import token_logprobs
from maxtext.training.objectives.base import StepContext
from maxtext.training.objectives.next_token import NextToken
from tests import helpers

REFERENCE = Path(__file__).parent / "reference"
OURS = ["tied_head_dtype=bfloat16", "attention=autoselected"]


def chains(inputs, targets, segments):
    """One of MaxText's rows as ours."""
    ids = np.unique(segments[segments > 0])
    return [np.append(inputs[segments == i], targets[segments == i][-1]) for i in ids]


def stored_rows(path):
    arrays = np.load(path)
    names = "inputs", "targets", "inputs_segmentation"
    return list(map(chains, *(arrays[name].reshape(-1, 32) for name in names)))


def load_params(model, items, mesh):
    abstract = {"params": {"params": model.abstract_params(mesh)}}
    return Checkpoint(str(items.absolute()), "test").restore(abstract, model.stacking)["params"][
        "params"
    ]


def check_logits(folder, *arguments):
    case, expected = (
        json.loads((folder / "case.json").read_text()),
        np.load(folder / "expected.npz"),
    )
    model = Model(model_config(loader.load([*case["model_overrides"], *OURS, *arguments]).config))
    batch, mesh = pack_chains(stored_rows(folder / "expected.npz"), 32), helpers.mesh(tensor=2)

    @jax.jit
    def forward(params, batch):
        output = model.output(params, batch)
        losses = -token_logprobs(output, batch.targets) * batch.weights
        return helpers.logits(output), losses, NextToken(model)(params, batch, StepContext())

    with jax.set_mesh(mesh):
        params = load_params(model, folder / case["checkpoint"], mesh)
        logits, losses, outcome = jax.device_get(
            forward(params, to_devices(lambda _: batch, 3, mesh))
        )
    real = batch.weights > 0
    if "logits" in expected:
        np.testing.assert_allclose(logits[real], expected["logits"][real], atol=1e-4, rtol=0)
    else:
        first, whole = expected["logits_first_256"][real], expected["logits_at_index"]
        np.testing.assert_allclose(logits[real][:, :256], first, atol=1e-4, rtol=0)
        np.testing.assert_allclose(logits[*expected["logits_index"].T], whole, atol=1e-4, rtol=0)
    np.testing.assert_allclose(losses, expected["token_loss"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(outcome.loss / outcome.weight, expected["loss"], rtol=1e-5)
    assert outcome.weight == expected["total_weights"]
    tflops = 3 * model.flops_per_row(32) / 1e12
    np.testing.assert_allclose(tflops, case["per_device_tflops_for_expected_batch"], rtol=1e-6)


class OnStoredRows(Pretraining):
    """Pre-training on the batches that MaxText was given, in their order."""

    def __init__(self, path):
        self.rows = stored_rows(path)

    def dataset(self, setup, split, batch_size):
        return helpers.Rows(self.rows, pack_chains)


def check_trajectory(folder, name, tmp_path, *arguments, file="trajectory.json"):
    expected = json.loads((folder / file).read_text())["runs"][name]
    run = helpers.Run(tmp_path)
    overrides = [
        x.replace("=checkpoints/", f"={folder}/checkpoints/") for x in expected["overrides"]
    ]
    places = run.arguments()[len(helpers.TINY) :]
    config = loader.load([*overrides, *OURS, *places, *arguments]).config
    job = helpers.train(OnStoredRows(folder / "trajectory_batches.npz"), config, helpers.mesh())
    with jax.set_mesh(mesh := job.mesh):
        final = load_params(job.model, run.items(config.steps - 1), mesh)
    compared = [key for key in expected if key.startswith(("learning/", "optim/"))]
    assert "learning/loss" in compared and "learning/param_norm" in compared
    for key in ["step", *compared]:
        np.testing.assert_allclose(run.values(key), expected[key], rtol=5e-4, err_msg=key)
    return traverse_util.flatten_dict(final, sep="/")
