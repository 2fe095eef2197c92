"""Each folder in tests/reference/families gives the values that transformers gave."""

import json

import jax
import numpy as np
import pytest

from maxtext.checkpoints.huggingface.write import Exporter
from maxtext.training.losses.logprobs import token_logprobs
from tests import helpers
from tests import huggingface as hf

TOLERANCE = 1e-4
each_family = pytest.mark.parametrize("folder", hf.FAMILIES.values(), ids=hf.FAMILIES)


@pytest.fixture(autouse=True)
def one_device():
    with jax.set_mesh(helpers.mesh()):
        yield


@each_family
def test_log_probabilities_loss_and_gradients(folder):
    expected = json.loads((folder / "expected.json").read_text())
    setup, model, params = hf.on_one_device(folder)
    batch = hf.scored_rows(expected)
    weights = batch.weights * np.array([["parents" not in row] for row in expected["rows"]])

    def loss_of_the_chains(params):
        logprobs = token_logprobs(model.output(params, batch), batch.targets)
        return -(logprobs * weights).sum() / weights.sum(), logprobs

    (loss, logprobs), gradients = jax.jit(jax.value_and_grad(loss_of_the_chains, has_aux=True))(
        params
    )
    for ours, row in zip(np.asarray(logprobs), expected["rows"], strict=True):
        theirs = row["logprobs"][1:]
        np.testing.assert_allclose(ours[1 : 1 + len(theirs)], theirs, atol=TOLERANCE, rtol=0)
    assert float(loss) == pytest.approx(expected["loss"], abs=TOLERANCE)

    # An export's names may start otherwise than the folder's, as "transformer.wte.weight" does.
    tensors = dict(Exporter(model, setup.config).tensors(gradients))
    theirs = {name.replace("language_model.", ""): x for name, x in expected["grad_norms"].items()}
    first = min(theirs)
    prefix = next(name for name in tensors if name.endswith(first)).removesuffix(first)
    norms = {name.removeprefix(prefix): np.linalg.norm(x) for name, x in tensors.items()}
    assert norms == pytest.approx(theirs, rel=TOLERANCE)


@each_family
def test_an_export_reads_back_as_the_same_model(folder, tmp_path):
    _, model, params = hf.on_one_device(folder)
    exported = hf.export(folder, tmp_path / "out", "max_target_length=64", "export_dtype=float32")
    assert "quantization_config" not in json.loads((exported / "config.json").read_text())
    _, same_model, same_params = hf.on_one_device(exported)
    assert same_model.config == model.config
    jax.tree.map(np.testing.assert_array_equal, same_params, params)
