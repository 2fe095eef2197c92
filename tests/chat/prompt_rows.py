"""A file of prompts with 15 drawn answers, of which two are decoded at once."""

from tests import helpers
from tests import huggingface as hf

RECORD = ".out.jsonl.generate.json"
ROWS = [{"tokens": [3 + n] * (2 + n), "max_new_tokens": 9 - n, "é": n} for n in range(5)]
KEYS = {
    "load_parameters_path": hf.LLAMA,
    "dtype": "float32",
    "decode_sampling_strategy": "weighted",
    "num_return_sequences": 3,
    "max_num_seqs": 2,
}


def command(folder, rows=ROWS, **keys):
    files = {"input_file": hf.write_rows(folder / "in.jsonl", rows)}
    files["output_file"] = folder / "out.jsonl"
    return ["generate", *(f"{name}={value}" for name, value in (KEYS | files | keys).items())]


def generate(*arguments, **keys):
    return helpers.maxtext(*command(*arguments, **keys))
