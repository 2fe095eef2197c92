"""`maxtext distill` and `maxtext teacher-logits`, from their command lines."""

import gzip
import json
import re
import shutil

import numpy as np
import pytest

from maxtext.configs import loader
from tests import corpora, helpers
from tests import huggingface as hf
from tests.reference_cases import REFERENCE

QUICK = "enable_checkpointing=False"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("distill")


@pytest.fixture(scope="module")
def data(root):
    path = corpora.write(root / "a.jsonl", corpora.texts(200, longest=9))
    return "dataset_type=files", f"train_files={path}", "packing=False"


@pytest.fixture(scope="module")
def teacher(root, data):
    """Of another family and size."""
    shape = (
        "decoder_block=qwen3",
        "use_qk_norm=True",
        "base_emb_dim=48",
        "base_num_decoder_layers=1",
    )
    return helpers.Run(root, "teacher").train(*data, *shape, "steps=20").items(19)


@pytest.fixture(scope="module")
def job(data, teacher):
    weights = f"teacher_overrides.load_parameters_path={teacher}"
    return *data, weights, "per_device_batch_size=2", "distill_temperature=2", "dropout_rate=0.1"


def attempt(run, *arguments, command="distill"):
    return helpers.maxtext(command, *run.arguments(*arguments))


def distill(run, *arguments):
    run.log = attempt(run, *arguments).succeeded().log
    return run


def write(folder, *arguments):
    run = helpers.Run(folder.parent)
    return attempt(run, *arguments, f"offline_data_dir={folder}", command="teacher-logits")


def assert_same(run, other):
    assert len(run.values()) == len(other.values()) > 0
    for key in (
        "learning/loss",
        "learning/raw_grad_norm",
        "distill/kl_div_T1",
        "distill/teacher_loss",
    ):
        np.testing.assert_allclose(run.values(key), other.values(key), rtol=2e-5, err_msg=key)


@pytest.fixture(scope="module")
def online(root, job, data):
    evaluation = "eval_interval=3", "eval_steps=1", data[1].replace("train_files", "eval_files")
    return distill(helpers.Run(root, "online"), *job, *evaluation, "checkpoint_period=1")


@pytest.fixture(scope="module")
def stored(root, job):
    write(root / "logits", *job, "top_k=256").succeeded()
    return root / "logits"


def test_it_reports_maxtexts_metrics_and_saves_only_the_student(online, tmp_path):
    names = "total_loss hard_loss soft_loss teacher_loss kl_div_T1 kl_div_at_T student_perplexity "
    names += "teacher_perplexity out_proj_feature_loss temperature alpha beta_feature"
    first = {k.removeprefix("distill/"): v for k, v in online.records()[0].items()}
    assert first.keys() >= set(names.split())
    assert first["learning/loss"] == pytest.approx(
        first["hard_loss"] / 2 + 2 * first["kl_div_at_T"]
    )
    assert first["teacher_loss"] < first["hard_loss"] - 2
    assert len(re.findall(r"Distillation metrics \| total_loss=\S+ hard_loss=", online.log)) == 4
    assert len(online.values("eval/hard_loss")) == 2
    assert "query_norm" not in (online.items(3) / "_METADATA").read_text()
    folder = hf.export(online.items(3), tmp_path / "out")
    assert json.loads((folder / "config.json").read_text())["hidden_size"] == 32


def test_accumulated_under_linen_on_another_mesh_it_is_the_same_run(job, online, tmp_path):
    mesh = "ici_tensor_parallelism=2", "ici_context_parallelism=2", "enable_nnx=False"
    mesh += ("dcn_data_parallelism=2",)
    parts = "per_device_batch_size=0.5", "gradient_accumulation_steps=4"
    assert_same(distill(helpers.Run(tmp_path), *job, *mesh, *parts, QUICK), online)


def test_a_resumed_run_is_the_unbroken_one(job, online, tmp_path):
    run = helpers.Run(tmp_path)
    shutil.copytree(online.items(1).parent, run.items(1).parent)
    assert distill(run, *job).values() == online.values()[2:]


def test_a_student_equal_to_its_teacher_has_no_kl_and_takes_its_vocabulary(tmp_path):
    config = tmp_path / "job.yml"
    both = f"{{load_parameters_path: {hf.QWEN3}}}"
    config.write_text(f"student_overrides: {both}\nteacher_overrides: {both}\ndistill_beta: 1\n")
    run = helpers.Run(tmp_path)
    keys = [key for key in run.arguments("steps=1", QUICK) if key not in helpers.SIZE[:-1]]
    helpers.maxtext("distill", config, *keys, "tokenizer_type=huggingface").succeeded()
    assert abs(run.values("distill/kl_div_T1")[0]) < 1e-6
    assert abs(run.values("distill/out_proj_feature_loss")[0]) < 1e-6


def test_offline_with_the_whole_vocabulary_is_online_and_resumes(job, stored, online, tmp_path):
    run, keys = helpers.Run(tmp_path), (*job[4:], f"offline_data_dir={stored}")
    distill(run, *keys, "steps=2", "learning_rate_schedule_steps=4")
    assert "teacher: " not in distill(run, *keys, "learning_rate_schedule_steps=4").log
    assert_same(run, online)


@pytest.mark.slow
def test_trees_offline_and_online(job, tmp_path):
    rows = [{"tokens": [i, 6, 7, 8, 9], "parents": [-1, 0, 1, 1, 3]} for i in range(150)]
    trees = f"train_files={hf.write_rows(tmp_path / 'trees.jsonl', rows)}"
    keys = *job, trees, "use_sft=True", "packing=True", "steps=-1", QUICK
    write(tmp_path / "logits", *keys, "top_k=256", "ici_tensor_parallelism=2").succeeded()
    offline = distill(helpers.Run(tmp_path), *keys, f"offline_data_dir={tmp_path / 'logits'}")
    assert_same(offline, distill(helpers.Run(tmp_path, "online"), *keys))
    assert sum(offline.values("learning/total_weights")) == 4 * 150


@pytest.mark.slow
def test_two_processes_write_and_one_finishes_their_work(job, stored, online, tmp_path):
    folder, run = tmp_path / "logits", helpers.Run(tmp_path)
    arguments = run.arguments(*job, f"offline_data_dir={folder}", "top_k=256")
    options = "--processes", 2, "--devices-per-process", 4
    helpers.finish(helpers.start("launch", *options, "teacher-logits", *arguments)).succeeded()
    first, second = sorted(folder.glob("*.array_record"))
    assert second.name == "teacher_top_k_part_00001_host_001.array_record"
    first.unlink()
    assert (
        "is incomplete: it has 1 of its 2 parts" in helpers.maxtext("distill", *arguments).refusal()
    )
    assert "1 of 2 parts are left" in write(folder, *job, "top_k=256").succeeded().log
    assert_same(distill(run, *job[4:], f"offline_data_dir={folder}", QUICK), online)


def test_files_that_maxtext_wrote_hold_our_logits_of_its_teacher(tmp_path):
    for file in (REFERENCE / "teacher_logits").iterdir():
        (tmp_path / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    case, run = REFERENCE / "default_linen_scanned", helpers.Run(tmp_path)
    keys = json.loads((case / "case.json").read_text())["model_overrides"]
    keys += [f"load_parameters_path={case}/checkpoints/4/items", "dataset_type=grain", QUICK]
    keys += [
        f"offline_data_dir={tmp_path}",
        "num_epoch=2",
        "learning_rate=0",
        "sharding_tolerance=1",
    ]
    assert "These files are MaxText's" in distill(run, *keys).log
    assert np.abs(run.values("distill/kl_div_T1")).max() < 1e-6
    np.testing.assert_allclose(run.values(), [run.values()[0]] * 2, rtol=1e-6)
    next(tmp_path.glob("*part_00000*")).unlink()
    assert "part 0 of host 0 is missing" in attempt(run, *keys).refusal()


def test_plan_counts_the_teacher_and_needs_no_weights():
    def total(*arguments):
        report = helpers.maxtext("plan", *arguments, *helpers.TINY).succeeded().out
        return float(re.search(r"weights +(\S+) MiB", report)[1])

    assert total("distill", "teacher_overrides.base_mlp_dim=8192") > 10 * total()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("teacher_overrides.load_parameters_path=", "the teacher has no weights"),
        ("teacher_overrides.load_parameters_path=/no", "teacher_overrides: load_parameters_path"),
        ("teacher_overrides.base_emb_dim=64", "does not fit this run"),
        ("teacher_overrides.max_target_length=16", "they share one job"),
        ("teacher_overrides.stepz=1", "unknown key 'stepz'"),
        ("student_overrides.vocab_size=512", "vocab_size=256 and the student 512"),
        ("tokenizer_type=sentencepiece tokenizer_path=PIECES", "has other tokens than"),
        ("parallel_threads=True", "the teacher lacks the tags"),
        ("sft_train_on_completion_only=True", "needs use_sft=True"),
        ("distill_beta=1", "32 wide and the teacher 48"),
        ("distill_beta=1 base_emb_dim=48", "give distill_layer_indices below 1"),
        ("distill_layer_indices=[0]", "set distill_beta above 0"),
        ("distill_alpha=1.5", "distill_alpha='1.5' is not accepted"),
        ("distill_alpha_end=0", "needs distill_alpha_schedule"),
        ("distill_beta_schedule=cosine", "needs distill_beta_end"),
        ("offline_data_dir=/no", "has no rows in teacher_top_k_part"),
        ("offline_data_dir=STORED max_target_length=16", "made for max_target_length=32"),
        ("offline_data_dir=STORED vocab_size=512", "made for vocab_size=256"),
        ("offline_data_dir=STORED distill_beta=1", "offline_data_dir has none"),
        (
            "offline_data_dir=STORED tokenizer_type=sentencepiece tokenizer_path=PIECES",
            "made for another tokenizer",
        ),
    ],
)
def test_refusals(change, message, job, stored, tmp_path):
    pieces = corpora.write_sentencepiece(tmp_path / "pieces")
    change = change.replace("STORED", str(stored)).replace("PIECES", str(pieces))
    assert message in attempt(helpers.Run(tmp_path), *job, *change.split()).refusal()


def test_other_commands_and_other_arguments_are_refused(job, stored, tmp_path):
    run = helpers.Run(tmp_path)
    assert "there is no teacher" in attempt(run).refusal()
    assert "is for `maxtext distill`" in run.attempt(*job).refusal()
    assert "begun with another top_k: 256, not 8" in write(stored, *job, "top_k=8").refusal()
    other = write(stored, *job, "top_k=256", "teacher_overrides.rope_max_timescale=3")
    assert "another teacher's rope_max_timescale" in other.refusal()
    shutil.copytree(stored, tmp_path / "outer/inner")
    assert "has no rows" in attempt(run, f"offline_data_dir={tmp_path}/outer").refusal()


def test_a_student_takes_the_vocabulary_of_stored_logits(stored):
    student = loader.load([f"offline_data_dir={stored}"]).config
    assert (student.vocab_size, student.tokenizer_type) == (256, "bytes")


@pytest.mark.parametrize("fault", ["cut short", "no manifest", "odd manifest"])
def test_damaged_files_are_refused(fault, stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "logits")
    (part,) = folder.glob("*.array_record")
    if fault == "cut short":
        part.write_bytes(part.read_bytes()[:100_000])
    elif fault == "no manifest":
        (folder / "teacher_logits.json").unlink()
    else:
        (folder / "teacher_logits.json").write_text('{"format_version": 1, "rows": 0}')
    message = attempt(helpers.Run(tmp_path), f"offline_data_dir={folder}").refusal()
    assert ("json is damaged" if fault == "odd manifest" else "incomplete") in message
