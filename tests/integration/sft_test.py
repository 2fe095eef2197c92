"""`maxtext sft`, from its command line."""

import jax
import numpy as np
import pytest

from tests import helpers
from tests import huggingface as hf

ROWS = [{"messages": hf.turns("q" * (i % 5), f"{i}{hf.TRACE * (i % 2)}")} for i in range(40)]
THREADS = "parallel_threads=True", "max_target_length=64", "steps=-1"
LORA = "lora.enable_lora=True", "lora.lora_rank=2", "lora.lora_alpha=8"


def weights(items, *arguments):
    return hf.on_weights(items, lambda _, params: jax.device_get(params), *arguments)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return helpers.Run(tmp_path_factory.mktemp("base")).train("steps=1").items(0)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    run = helpers.Run(tmp_path_factory.mktemp("tuned"))
    arguments = *THREADS, "num_epoch=2", f"load_parameters_path={base}", "checkpoint_period=1"
    run.log = hf.fine_tune(run, ROWS, *arguments).succeeded().log
    return run, arguments


def test_the_steps_follow_from_the_epochs_and_every_token_is_trained_on(tuned):
    run, _ = tuned
    assert f"num_epoch=2 takes {len(run.values())} steps" in run.log
    # Each answer's digits and end token; in a trace, all but the joined copy and a shared tag.
    assert sum(run.values("learning/total_weights")) == 2 * (70 + 40 + 20 * 15)
    assert run.values()[-1] < run.values()[0] - 0.3


def test_a_resumed_run_on_another_mesh_is_the_unbroken_one(tuned, tmp_path):
    (unbroken, arguments), run = tuned, helpers.Run(tmp_path)
    steps = f"learning_rate_schedule_steps={len(unbroken.values())}"
    hf.fine_tune(run, ROWS, *arguments, steps, "steps=2").succeeded()
    mesh = "ici_context_parallelism=4", "per_device_batch_size=0.25", "global_batch_size=8"
    assert "Resuming" in hf.fine_tune(run, ROWS, *arguments, *mesh).succeeded().log
    np.testing.assert_allclose(run.values(), unbroken.values(), rtol=2e-5)


def test_a_tag_starts_as_the_mean_of_its_spelling(base):
    old, new = weights(base), weights(base, "parallel_threads=True")
    for table in (
        lambda params: params["token_embedder"]["embedding"],
        lambda params: params["decoder"]["logits_dense"]["kernel"].T,
    ):
        assert table(new).shape == (320, 32)
        np.testing.assert_array_equal(table(new)[:256], table(old))
        np.testing.assert_allclose(table(new)[265], table(old)[list(b"/Thread")].mean(0), atol=1e-6)


def test_a_tree_has_the_loss_of_its_paths(tmp_path):
    tree = {"tokens": [5, 6, 7, 8, 9], "parents": [-1, 0, 1, 1, 3], "weights": [1, 1, 1, 0.5, 1]}
    paths = [{"tokens": [5, 6, 7]}, {"tokens": [5, 6, 8, 9], "weights": [0, 0, 0.5, 1]}]
    runs = [helpers.Run(tmp_path, name) for name in ("tree", "paths")]
    for run, rows in zip(runs, ([tree], paths), strict=True):
        hf.fine_tune(run, rows, "steps=1", "enable_checkpointing=False").succeeded()
    for name in "loss", "raw_grad_norm", "total_weights":
        np.testing.assert_allclose(*(run.values(f"learning/{name}") for run in runs), rtol=1e-5)


@pytest.mark.parametrize("api", ["nnx", helpers.slow("linen")])
def test_lora_moves_only_its_adapters_and_export_merges_them(api, base, tmp_path):
    run, rows = helpers.Run(tmp_path), hf.chains([np.arange(24) * 7])
    hf.fine_tune(
        run, ROWS, *helpers.APIS[api], *LORA, f"load_parameters_path={base}", "steps=2"
    ).succeeded()
    before = dict(jax.tree.leaves_with_path(weights(base)))
    for path, value in jax.tree.leaves_with_path(weights(run.items(1))):
        assert value.any() if "lora" in str(path) else np.array_equal(value, before[path]), path
    adapted = hf.logits(run.items(1), rows)
    assert np.abs(adapted - hf.logits(base, rows)).max() > 0.01
    merged = hf.export(run.items(1), tmp_path / "out")
    np.testing.assert_allclose(hf.logits(merged, rows), adapted, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "adam_pax"])
def test_adamw_mask_spares_what_it_names(optimizer, tmp_path):
    """A rate of almost 0 and a huge decay leave only the decay."""
    keys = (
        "learning_rate=1e-9",
        "adam_weight_decay=5e8",
        "adamw_mask=[norm]",
        f"opt_type={optimizer}",
    )
    run = helpers.Run(tmp_path).train(*keys, "steps=1")
    params = weights(run.items(0))
    np.testing.assert_allclose(params["decoder"]["decoder_norm"]["scale"], 1, atol=1e-6)
    np.testing.assert_allclose(params["token_embedder"]["embedding"].std(), 0.5, atol=0.02)
    assert "Resuming" in run.train(*keys, "steps=2").log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "global_batch_size=20",
            "1 x 8 devices = 8 rows: 20 / 8 = 2.5 microbatches. Take 16 or 24",
        ),
        ("global_batch_size=16 gradient_accumulation_steps=3", "give only one"),
        ("lora.enable_lora=True", "needs a lora.lora_rank"),
        ("adamw_mask=(", "not a regular expression"),
        ("ici_context_parallelism=4 max_target_length=30", "do not divide max_target_length"),
        ("train_on_joined_threads=True", "needs parallel_threads"),
        ("use_sft=False", "is `maxtext train`"),
    ],
)
def test_refusals(arguments, message, tmp_path):
    assert message in hf.fine_tune(helpers.Run(tmp_path), ROWS, *arguments.split()).refusal()


def test_maxtext_s_module_path_asks_for_data():
    module = "maxtext.trainers.post_train.sft.train_sft"
    result = helpers.finish(
        helpers.start(
            "src/maxtext/configs/post_train/sft.yml",
            "dataset_type=files",
            "run_name=a",
            module=module,
        )
    )
    assert "maxtext sft train_files=" in result.refusal()
