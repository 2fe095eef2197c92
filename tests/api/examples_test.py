"""The three examples of the Python API, its notebook, and the code on its pages of the manual."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

import maxtext
from tests import helpers
from tests.post_training import cases

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def output_of(example, folder):
    path = ROOT / "examples" / example
    assert len(path.read_text().splitlines()) < 60
    variables = {"JAX_NUM_CPU_DEVICES": 1, "M_PER_DEVICE_BATCH_SIZE": 2, "M_MAX_TARGET_LENGTH": 32}
    options = {"env": helpers.environment(**variables), "cwd": folder, "errors": "replace"}
    return subprocess.check_output([sys.executable, path], **options)


def test_the_new_loss_learns(tmp_path):
    out = output_of("focal_loss.py", tmp_path)
    first, last = map(float, re.findall(r"cross entropy ([\d.]+)", out))
    assert last < first - 2


def test_the_new_loss_without_its_focus_is_the_packaged_one(tmp_path):
    keys = f"custom_job={ROOT}/examples/focal_loss.py", "custom_options.gamma=0"
    own, packaged = helpers.Run(tmp_path).train(*keys), helpers.Run(tmp_path, "packaged").train()
    np.testing.assert_allclose(own.values(), packaged.values(), rtol=1e-5)


def test_the_new_layer_learns(tmp_path):
    out = output_of("squared_relu_layer.py", tmp_path)
    first, last = map(float, re.search(r"loss ([\d.]+) -> ([\d.]+)", out).groups())
    assert last < first - 2


def test_the_plain_flax_model_shares_its_answers_evenly(tmp_path):
    out = output_of("own_flax_model.py", tmp_path)
    logprobs = np.float32(re.search(r"\[(.*)\]", out)[1].split())
    np.testing.assert_allclose(np.exp(logprobs), [1 / 3] * 3, atol=0.05)


def test_the_notebook_runs_in_a_kernel(tmp_path):
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", 4)
    variables = helpers.environment(JAX_NUM_CPU_DEVICES=1)
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}})
    client.execute(env=variables)
    results = [x for cell in notebook.cells for x in cell.get("outputs", []) if "data" in x]
    _, answers, (right, wrong), _, folder = (
        ast.literal_eval(x.data["text/plain"]) for x in results
    )
    assert answers == [" meow", " hoot"] and right > wrong + 3
    assert Path(folder, "config.json").exists()


def classes_of_the_manual():
    text, names = (ROOT / "docs/extending.md").read_text(), {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if "\nclass " in block:
            exec(block, names)
    return names


def test_the_jobs_in_the_manual_train(tmp_path):
    names, first_dpo_loss = classes_of_the_manual(), cases.CASES["preference_cases"][0]["loss"]

    def train(command, arguments, job, **more):
        keys = dict(pair.split("=", 1) for pair in arguments) | {"run_name": job} | more
        return maxtext.train(command, custom_job=names[job], **keys).history

    tiny = helpers.Run(tmp_path).arguments()
    assert len(train("train", tiny, "Lion", custom_options={"good_enough": 9})) == 1
    first, *_, last = train("train", tiny, "OnSquares", dataset_type="custom")
    assert last["learning/loss"] < first["learning/loss"] - 1
    pairs = cases.Dpo(tmp_path).arguments(f"reference_parameters_path={cases.REFERENCE}")
    cases.assert_close(train("dpo", pairs, "MyDpo", steps=1)[0]["learning/loss"], first_dpo_loss)
