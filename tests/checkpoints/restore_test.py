import itertools
import json
import shutil

import jax
import numpy as np
import pytest

from maxtext.data.batch import pack_chains
from tests import helpers
from tests.reference_cases import REFERENCE, load_params

VARIANTS = [
    (f"enable_nnx={nnx}", f"scan_layers={scan}")
    for nnx, scan in itertools.product([True, False], repeat=2)
]


def tree_of(items):
    leaves = json.loads((items / "_METADATA").read_text())["tree_metadata"]
    return {name: leaf["key_metadata"] for name, leaf in leaves.items() if "nnx_aux" not in name}


@pytest.mark.parametrize("written_by", [*VARIANTS[:2], *map(helpers.slow, VARIANTS[2:])])
def test_each_variant_loads_what_any_other_saved(written_by, tmp_path):
    items = helpers.Run(tmp_path).train(*written_by, "steps=2").items(1)
    batch, results = pack_chains([[np.arange(33)]] * 2, 32), []
    with jax.set_mesh(mesh := helpers.mesh(1, 2, 2)):
        for variant in VARIANTS:
            model = helpers.model(*variant)
            results.append(jax.jit(model.output)(load_params(model, items, mesh), batch).hidden)
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], atol=1e-5)


@pytest.mark.parametrize("case", ["default_linen_scanned", "default_nnx_unscanned"])
def test_we_resume_maxtexts_run_and_write_its_tree(case, tmp_path):
    run, theirs = helpers.Run(tmp_path), REFERENCE / case / "checkpoints/4"
    shutil.copytree(theirs, run.items(4).parent)
    run.train(
        *json.loads((REFERENCE / case / "case.json").read_text())["model_overrides"], "steps=6"
    )
    assert run.values("step") == [5]
    assert "has no data position of ours" in run.log
    assert tree_of(run.items(5)) == tree_of(theirs / "items")


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("base_mlp_dim=64", "mlp/wo/kernel: [72, 3, 40] in the checkpoint, [64, 3, 40] here"),
        (
            "base_num_decoder_layers=2 scan_layers=False",
            "[72, 3, 40] in the checkpoint, [72, 2, 40] here",
        ),
        ("use_qk_norm=True", "key_norm/scale: absent in the checkpoint, [16, 3] here"),
        (
            "logits_via_embedding=True",
            "logits_dense/kernel: [40, 256] in the checkpoint, absent here",
        ),
        ("opt_type=adam_pax", "opt_state/0/count: [] in the checkpoint, absent here"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(change, difference, tmp_path):
    case = REFERENCE / "default_linen_scanned"
    keys = json.loads((case / "case.json").read_text())["model_overrides"]
    path = f"load_full_state_path={case}/checkpoints/4/items"
    assert difference in helpers.Run(tmp_path).attempt(*keys, path, *change.split()).refusal()
    assert not list(tmp_path.iterdir())


def test_a_damaged_or_later_checkpoint_is_named(tmp_path):
    items = helpers.Run(tmp_path, "first").train("steps=1").items(0)
    for path in items.glob("ocdbt.process_0/d/*"):
        path.write_bytes(path.read_bytes()[:10])
    assert (
        "cannot be read" in helpers.Run(tmp_path).attempt(f"load_parameters_path={items}").refusal()
    )
    metadata = items.parent / "_CHECKPOINT_METADATA"
    metadata.write_text(metadata.read_text().replace('"format_version": 5', '"format_version": 99'))
    assert "version 99" in helpers.Run(tmp_path).attempt(f"load_parameters_path={items}").refusal()


def test_the_weights_that_maxtexts_distillation_saves():
    case = REFERENCE / "default_linen_scanned"
    keys = json.loads((case / "case.json").read_text())["model_overrides"]
    with jax.set_mesh(mesh := helpers.mesh()):
        model = helpers.model(*keys, "scan_layers=False")
        paths = REFERENCE / "distilled/model_params", case / "checkpoints/4/items"
        jax.tree.map(np.testing.assert_array_equal, *(load_params(model, x, mesh) for x in paths))
