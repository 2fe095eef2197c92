"""An export has each expert's adapter merged into that expert."""

import jax
import numpy as np

from maxtext.checkpoints.huggingface.write import Exporter
from maxtext.models import params as trees
from tests import helpers

LORA = "lora.enable_lora=True", "lora.lora_rank=3", "lora.lora_alpha=6"


def exported(values, *keys):
    return dict(Exporter(helpers.model(*keys), helpers.config(*keys)).tensors(values))


def test_experts_are_exported_with_their_adapters():
    rng, keys = np.random.default_rng(0), (*helpers.DEEPSEEK, "scan_layers=False")
    with jax.set_mesh(mesh := helpers.mesh()):
        shapes = trees.flatten(helpers.model(*keys, *LORA).abstract_params(mesh))
        leaves = {path: rng.standard_normal(x.shape, np.float32) for path, x in shapes.items()}
        # The dense layers' adapters are left at zero, as they start.
        leaves |= {path: 0 * x for path, x in leaves.items() if path.endswith("/lora_b")}
        merged = {path: x for path, x in leaves.items() if "lora_" not in path}
        experts = [path for path in merged if f"{path}_lora_a" in leaves]
        for path in experts:
            merged[path] = merged[path] + 2 * leaves[f"{path}_lora_a"] @ leaves[f"{path}_lora_b"]
        adapted, plain = (jax.device_put(trees.unflatten(x)) for x in (leaves, merged))
        ours, expected = exported(adapted, *keys, *LORA), exported(plain, *keys)
    assert experts and ours.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_allclose(ours[name], x, atol=1e-5, err_msg=name)
