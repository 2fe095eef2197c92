"""A tiny model with random weights that writes only some bytes, so its text is its tokens."""

import json

import numpy as np

from tests import helpers
from tests import huggingface as hf

LETTERS = bytes(range(ord("a"), ord("z") + 1))
DRAWS = "decode_sampling_strategy=topk", "decode_sampling_top_k=5"


def make(folder, written=LETTERS):
    """Returns the keys of a new one."""

    def change(tensors):
        for name in "model.embed_tokens.weight", "lm_head.weight":
            tensors[name] = np.resize(tensors[name], (256, 64))
        tensors["lm_head.weight"][~np.isin(np.arange(256), list(written))] = 0

    return keys(hf.with_tensors(hf.LLAMA, folder, change, vocab_size=256))


def keys(folder):
    return (
        *(f"load_parameters_path={folder}", "dtype=float32"),
        *("tokenizer_type=bytes", f"chat_template={hf.SHORT}"),
    )


def read(path):
    return list(map(json.loads, path.read_text().splitlines()))


def generated(folder, conversations, *arguments):
    """Returns what `generate` answers to each list of messages."""
    rows = hf.write_rows(folder / "in.jsonl", [{"messages": own} for own in conversations])
    files = f"input_file={rows}", f"output_file={folder}/out.jsonl", "overwrite_output=True"
    helpers.maxtext("generate", *files, *arguments).succeeded()
    return [row["completion"] for row in read(folder / "out.jsonl")]
