"""The dtype in which `maxtext generate` holds its weights."""

import json

import numpy as np
import pytest

from tests import helpers
from tests import huggingface as hf


def generate(model, folder, *keys):
    """Returns the log, and the first token's log-probability."""
    (folder / "in.jsonl").write_text('{"tokens": [5, 6, 7]}\n')
    files = f"input_file={folder}/in.jsonl", f"output_file={folder}/out.jsonl"
    arguments = f"load_parameters_path={model}", "dtype=float32", "max_new_tokens=1", *files, *keys
    log = helpers.maxtext("generate", *arguments, "overwrite_output=True").succeeded().log
    return log, json.loads((folder / "out.jsonl").read_text())["logprobs"][0]


@pytest.mark.slow
def test_it_is_that_of_the_files_whatever_config_json_says_or_int8_if_asked(tmp_path):
    narrow = hf.export(hf.QWEN3, tmp_path / "narrow", "export_dtype=bfloat16")
    wide = hf.export(narrow, tmp_path / "wide", "export_dtype=float32")
    (wide / "config.json").write_bytes((narrow / "config.json").read_bytes())
    wide_log, exact = generate(wide, tmp_path)
    narrow_log, same = generate(narrow, tmp_path)
    int8_log, near = generate(narrow, tmp_path, "decode_weight_dtype=int8")
    assert "with float32 weights" in wide_log
    assert "with bfloat16 weights" in narrow_log
    assert "with int8 weights" in int8_log
    np.testing.assert_allclose(same, exact, atol=1e-5)
    assert 1e-5 < abs(near - exact) < 0.1
