"""A full disk, a closed pipe or an overflow ends any command with at most one message."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import corpora, helpers
from tests import huggingface as hf

SCORE = "score load_parameters_path={model} input_file={rows} output_file={out}/scores.jsonl"
GENERATE = "generate load_parameters_path={model} prompt=a tokenizer_type=bytes"
LOGITS = "teacher-logits teacher_overrides.load_parameters_path={model} offline_data_dir={out}"
PREPARE = "prepare dataset_type=files train_files={texts} data_cache_dir={out}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return helpers.Run(tmp_path_factory.mktemp("trained")).train("steps=1")


def command(text, model, folder):
    rows = hf.write_rows(folder / "rows.jsonl", [{"tokens": list(range(32))}] * 64)
    texts = corpora.write(folder / "texts.jsonl", corpora.texts(500))
    name, *keys = text.format(model=model, rows=rows, texts=texts, out=folder / "out").split()
    return name, *(helpers.TINY if name in ("teacher-logits", "prepare") else ()), *keys


def with_output(descriptor, *arguments):
    process = subprocess.Popen(
        [sys.executable, "-m", "maxtext", *arguments],
        env=helpers.environment(),
        stdout=descriptor,
        stderr=subprocess.PIPE,
        text=True,
    )
    os.close(descriptor)
    return helpers.finish(process)


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


@pytest.mark.parametrize(
    ("text", "file", "status"),
    [
        (SCORE, "scores.jsonl", 1),
        (PREPARE, ".tokens", 2),  # It blames data_cache_dir.
        helpers.slow(f"{LOGITS} top_k=16", ".array_record", 1),
        ("report {model}/../../.. output_file={out}/page.html", "page.html", 1),
    ],
)
def test_a_full_disk_is_named_and_leaves_no_part_of_a_file(text, file, status, run, tmp_path):
    arguments = command(text, run.items(0), tmp_path)
    helpers.maxtext(*arguments).succeeded()  # The compilation cache, which tests share, is written.
    shutil.rmtree(tmp_path / "out")
    with helpers.full_disk(5000):
        result = helpers.maxtext(*arguments)
    assert f"{file}: File too large; raise the limit" in result.failure(status)
    assert not list(tmp_path.rglob(f"*{file}*"))


@pytest.mark.parametrize("text", [SCORE, helpers.slow(GENERATE), helpers.slow(f"{LOGITS} top_k=4")])
def test_finite_weights_that_overflow_give_no_result(text, run, tmp_path):
    exported = hf.export(run.items(0), tmp_path / "exported")
    model = hf.with_tensors(exported, tmp_path / "in", lambda x: x["model.norm.weight"].fill(3e38))
    result = helpers.maxtext(*command(text, model, tmp_path))
    assert "are NaN or infinite, as the model's activations overflow" in result.failure()
    assert not result.out
    assert not {".jsonl", ".array_record"} & {path.suffix for path in tmp_path.glob("out/*")}


def test_output_that_nobody_reads_is_no_error():
    assert not with_output(closed_pipe(), "train", "--help").succeeded().log


def test_output_to_a_full_disk_is_one():
    result = with_output(os.open("/dev/full", os.O_WRONLY), "--version")
    assert result.failure().startswith("standard output: No space left on device")


@pytest.mark.slow
def test_generating_ends_when_its_reader_has_gone(run, tmp_path):
    log = with_output(closed_pipe(), *command(GENERATE, run.items(0), tmp_path)).succeeded().log
    assert "Traceback" not in log
    assert "tokens in" not in log
