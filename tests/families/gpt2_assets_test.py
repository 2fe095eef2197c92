"""The real GPT-2 gives what transformers 5.27.1 gave on a CPU, in float32."""

import json

import numpy as np

from tests import helpers
from tests import huggingface as hf

CASE = json.loads((hf.ROOT / "gpt2_case.json").read_text())


def test_its_scores_and_its_greedy_text(tmp_path):
    def run(command, *keys):
        keys = "load_parameters_path=openai-community/gpt2", *keys
        process = helpers.start(command, *keys, JAX_NUM_CPU_DEVICES=1, XLA_FLAGS="")
        return helpers.finish(process).succeeded()

    rows = hf.write_rows(tmp_path / "in.jsonl", [{"text": CASE["text"]}])
    run("score", f"input_file={rows}", f"output_file={tmp_path}/out.jsonl", "add_eos=False")
    ours = json.loads((tmp_path / "out.jsonl").read_text())
    assert ours["tokens"] == CASE["tokens"]
    np.testing.assert_allclose(ours["logprobs"][1:], CASE["logprobs"], atol=2e-4, rtol=0)
    answer = run("generate", f"prompt={CASE['prompt']}", "max_new_tokens=24").out
    assert answer == CASE["answer"] + "\n"
