"""Greedy decoding of a real model gives transformers' text. See tests/reference/README.md."""

import json

from tests import helpers
from tests import huggingface as hf

CASES = hf.ROOT / "smollm2_greedy.jsonl"
KEYS = "load_parameters_path=HuggingFaceTB/SmolLM2-135M", "dtype=float32", "max_new_tokens=32"


def test_a_file_with_refills_and_a_shared_prefix_and_one_streamed_prompt(tmp_path):
    def generate(*keys):
        process = helpers.start("generate", *KEYS, *keys, JAX_NUM_CPU_DEVICES=1, XLA_FLAGS="")
        return helpers.finish(process).succeeded()

    generate(f"input_file={CASES}", f"output_file={tmp_path}/out.jsonl", "max_num_seqs=4")
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert len(rows) == 5
    for row in rows:
        assert row["completion_tokens"] == row["expected_tokens"]
        assert row["completion"] == row["expected_text"]
    assert generate(f"prompt={rows[0]['prompt']}").out == rows[0]["expected_text"] + "\n"
