"""The cases of `maxtext smoke`, with its checks, but in this process."""

import math

from maxtext.commands.smoke import cases
from maxtext.configs import loader
from tests import helpers

RUNS = list(dict.fromkeys(case.run_name for case in cases.CASES))  # A save and its resume are one.


def check_run(name, api, root, dataset, tokenizer, vocab_size):
    keys = [f"base_output_directory={root}", f"dataset_path={dataset}", *helpers.SIZE]
    keys += [f"tokenizer_path={tokenizer}", f"vocab_size={vocab_size}", "ici_fsdp_parallelism=8"]
    for case in (case for case in cases.CASES if case.run_name == name):
        arguments = case.arguments(api, keys)
        log = helpers.maxtext("train", *arguments).succeeded().log
        assert not list(cases.errors(case, loader.load(arguments).config, root / name, log))
        assert "sharding of decoder/logits_dense/kernel" in log
    for record in cases.records(root / name):
        assert abs(record["learning/loss"] - math.log(vocab_size)) < 1.5
