"""`maxtext generate` goes on with a file where it stopped, and joins only what belongs together."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from maxtext.commands import generate_file, row_files
from maxtext.errors import UserError
from maxtext.io.growing_file import GrowingFile
from maxtext.jobs.setup import Setup
from tests import helpers
from tests import huggingface as hf
from tests.chat import speller
from tests.chat.prompt_rows import RECORD, ROWS, command, generate

FIXTURE = Path(__file__).parents[1] / "fixtures" / "answers_v1"
# Runs a command, and dies by SIGKILL in the middle of the third write to its output.
KILLED = """
import itertools, os, signal
from maxtext.cli.main import run
from maxtext.io.growing_file import GrowingFile
append, calls = GrowingFile.append, itertools.count(1)
def torn(file, content):
    is_last = next(calls) == 3
    append(file, content[:-9] if is_last else content)
    if is_last:
        os.kill(os.getpid(), signal.SIGKILL)
GrowingFile.append = torn
run()
"""


def assert_same(content, unbroken):
    """On another machine or mesh, the last bits of a log-probability differ."""
    lines, expected = ([json.loads(x) for x in own.splitlines()] for own in (content, unbroken))
    for line, other in zip(lines, expected, strict=True):
        np.testing.assert_allclose(line.pop("logprobs"), other.pop("logprobs"), atol=1e-5)
        assert line == other


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    generate(folder := tmp_path_factory.mktemp("finished")).succeeded()
    return folder


@pytest.fixture
def unbroken(finished):
    return (finished / "out.jsonl").read_bytes()


@pytest.fixture
def output(finished, tmp_path):
    """An output_file with 4 of its 15 answers, and its record."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "out.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:4]))
    return path


@pytest.mark.parametrize(("lines", "extra"), [(0, 0), (0, 9), (1, 0), (4, 30), (6, -1), (14, 1)])
def test_a_file_that_is_cut_anywhere_ends_as_an_unbroken_one(unbroken, output, lines, extra):
    output.write_bytes(unbroken[: len(b"".join(unbroken.splitlines(True)[:lines])) + extra])
    log = generate(output.parent).succeeded().log
    assert output.read_bytes() == unbroken
    kept = lines - (extra < 0)
    drawn = sum(len(line["completion_tokens"]) for line in speller.read(output)[kept:])
    assert f" {drawn} tokens in " in log


def test_an_editor_s_line_ends_and_the_zeros_of_a_power_cut_do_no_harm(unbroken, output):
    start = b"\xef\xbb\xbf" + output.read_bytes().replace(b"\n", b"\r\n\r\n")
    output.write_bytes(start + b"\0" * 99)
    assert "Going on after 4 of 15" in generate(output.parent).succeeded().log
    assert_same(output.read_bytes().removeprefix(start), b"".join(unbroken.splitlines(True)[4:]))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_cleanly_and_overwrite_output_still_goes_on(
    number, unbroken, tmp_path, monkeypatch
):
    append = GrowingFile.append
    with monkeypatch.context() as patch:

        def signalled(file, content):
            patch.setattr(GrowingFile, "append", append)
            append(file, content)
            signal.raise_signal(number)

        patch.setattr(GrowingFile, "append", signalled)
        stopped = generate(tmp_path, overwrite_output=True)
    count = len(speller.read(tmp_path / "out.jsonl"))
    assert stopped.status == 128 + number
    assert f"output_file has {count} of 15 answers" in stopped.log
    assert f"Going on after {count} of 15" in generate(tmp_path, overwrite_output=True).log
    assert (tmp_path / "out.jsonl").read_bytes() == unbroken


def test_a_full_disk_is_named_and_loses_no_answer(unbroken, output):
    arguments = command(output.parent)
    with helpers.full_disk(len(unbroken) - 20):
        assert "out.jsonl: File too large" in helpers.maxtext(*arguments).failure()
    assert "Going on after 14 of 15" in generate(output.parent).succeeded().log
    assert output.read_bytes() == unbroken


@pytest.mark.slow
def test_a_killed_file_ends_as_an_unbroken_one_in_any_batch(unbroken, tmp_path):
    killed = [sys.executable, "-c", KILLED, *command(tmp_path, max_num_seqs=1)]
    assert subprocess.run(killed, env=helpers.environment(JAX_NUM_CPU_DEVICES=1)).returncode == -9
    assert not (tmp_path / "out.jsonl").read_bytes().endswith(b"\n")
    assert "Going on after" in generate(tmp_path).log
    assert (tmp_path / "out.jsonl").read_bytes() == unbroken


@pytest.mark.slow
def test_two_processes_go_on_with_the_file_of_one(unbroken, output):
    ranks = helpers.start_ranks([0, 1], 2, *command(output.parent, ici_tensor_parallelism=2))
    first, _ = (result.succeeded() for result in helpers.finish_all(ranks))
    assert "Going on after 4 of 15" in first.log
    assert_same(output.read_bytes(), unbroken)


def test_a_finished_file_says_so_and_is_left_alone(finished, monkeypatch):
    monkeypatch.delattr(generate_file, "_write_in_order")
    before = (finished / "out.jsonl").stat()
    assert "is finished: it has all 15 answers" in generate(finished).succeeded().log
    assert "max_new_tokens=256, and not 5" in generate(finished, max_new_tokens=5).refusal()
    assert (finished / "out.jsonl").stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"decode_sampling_temperature": 0.5}, "decode_sampling_temperature=1.0, and not 0.5"),
        ({"init_weights_seed": 1}, "init_weights_seed=0, and not 1"),
        ({"num_return_sequences": 2}, "num_return_sequences=3, and not 2"),
        ({"stop_tokens": [7]}, "stop_tokens=[2], and not [7]"),
        ({"decode_weight_dtype": "int8"}, "decode_weight_dtype='', and not 'int8'"),
        ({"rows": ROWS[::-1]}, "another input_file"),
        ({"rows": [*ROWS[:-1], {"tokens": [1]}]}, "another input_file"),
    ],
)
def test_other_keys_or_rows_are_refused_before_weights_load(keys, cause, output, monkeypatch):
    monkeypatch.delattr(Setup, "load_parameters")
    before, refusal = output.read_bytes(), generate(output.parent, **keys).refusal()
    assert cause in refusal
    assert "overwrite_output=True" in refusal
    assert output.read_bytes() == before


def test_a_model_is_known_by_its_weights_and_not_by_its_path(unbroken, output, tmp_path):
    def change(tensors):
        tensors["model.norm.weight"][0] += 0.5

    other = hf.with_tensors(hf.LLAMA, tmp_path / "other", change)
    assert "other weights" in generate(tmp_path, load_parameters_path=other).refusal()
    moved = shutil.copytree(hf.LLAMA, tmp_path / "moved")
    assert "Going on after 4" in generate(tmp_path, load_parameters_path=moved).succeeded().log
    generate(tmp_path, load_parameters_path=other, overwrite_output=True).succeeded()
    assert len(speller.read(output)) == 15
    assert output.read_bytes().splitlines()[0] != unbroken.splitlines()[0]
    # The record is now the other model's, and does not vouch for a file that is moved here.
    output.write_bytes(unbroken)
    assert "does not give (answer 1)" in generate(tmp_path, load_parameters_path=other).refusal()


@pytest.mark.parametrize("record", [None, b"", b"[]", b'{"format_version": 1}'])
def test_answers_without_a_record_are_kept_only_if_they_come_out_the_same(record, unbroken, output):
    path, before = output.with_name(RECORD), output.read_bytes()
    path.unlink() if record is None else path.write_bytes(record)
    assert "does not give" in generate(output.parent, init_weights_seed=1).refusal()
    assert output.read_bytes() == before
    assert "no record of what made them" in generate(output.parent).succeeded().log
    assert output.read_bytes() == unbroken
    assert "is finished" in generate(output.parent).log


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda lines: [b"my notes"], "is not an output of"),
        (lambda lines: [b'{"tokens": [3, 3]}\n'], "is not an output of"),
        (lambda lines: [b"\xff\xfe\0\n5\n"], "is not an output of"),
        (lambda lines: [*lines[:2], b"[]\n", *lines[2:4]], "is damaged after 2 answers"),
        (lambda lines: lines[:2] + lines[3:], "does not follow the rows of input_file (answer 3)"),
        (lambda lines: lines + lines, "does not follow the rows of input_file (answer 16)"),
        (lambda lines: [*lines, b"my note"], "has more than these answers"),
    ],
)
def test_other_content_is_replaced_only_when_asked(change, cause, unbroken, output):
    output.write_bytes(content := b"".join(change(unbroken.splitlines(keepends=True))))
    assert cause in generate(output.parent).refusal()
    assert output.read_bytes() == content
    generate(output.parent, overwrite_output=True).succeeded()
    assert output.read_bytes() == unbroken


def test_a_second_job_on_the_same_file_is_refused(output):
    first = GrowingFile(str(output))
    assert "another job is writing" in generate(output.parent).refusal()
    first.close()


def test_a_record_of_version_1_goes_on_and_a_later_one_is_refused(unbroken, tmp_path):
    shutil.copyfile(FIXTURE / "out.jsonl", tmp_path / "out.jsonl")
    (tmp_path / RECORD).write_text('{"format_version": 2}')
    assert "has format version 2" in generate(tmp_path).refusal()
    shutil.copyfile(FIXTURE / "record.json", tmp_path / RECORD)
    assert "Going on after 2 of 15" in generate(tmp_path).succeeded().log
    assert_same((tmp_path / "out.jsonl").read_bytes(), unbroken)


def test_progress_is_in_plain_lines_off_a_terminal(output, monkeypatch):
    monkeypatch.setattr(generate_file, "_SECONDS_BETWEEN_PLAIN_LINES", 0)
    assert "Generating: 15 of 15 answers, about 0 s left" in generate(output.parent).log


@pytest.mark.parametrize(
    ("content", "is_replaced"),
    [("", True), ('{"a": 1}\n{"a": 2}', True), ('{\n"a": 1}', True), ('{"a": 1}\n{}', False)],
)
def test_the_shared_guard_spares_all_but_a_command_s_own_output(content, is_replaced, tmp_path):
    (path := tmp_path / "out").write_text(content)

    def guarded(*keys):
        return row_files.guarded_output(helpers.config(f"output_file={path}", *keys), bool)

    assert guarded("overwrite_output=True") == str(path)
    with contextlib.nullcontext() if is_replaced else pytest.raises(UserError, match="overwrite"):
        guarded()
