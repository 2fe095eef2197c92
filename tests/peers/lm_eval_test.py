"""`maxtext eval tasks=` gives the scores of lm-eval's own `hf` model, for every kind of request."""

import json
import random
from unittest import mock

import numpy as np
import pytest
import tokenizers

from tests import helpers
from tests import huggingface as hf

lm_eval, datasets = map(pytest.importorskip, ["lm_eval", "datasets"])
WORDS = ["red", "green", "blue", "stone", "river", "small", "large", "bird", "fish", "tree"]
CONTEXT = 96  # Some requests are longer.
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "complete": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{start}}",  # It may be empty, or end with a space.
        "doc_to_target": " {{choices[0]}}",
        "num_fewshot": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "story",
        "num_fewshot": 0,
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "gen_prefix": "It is",
        "generation_kwargs": {"until": ["ll", "ee"], "max_gen_toks": 12},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the tasks, and a model whose tokenizer adds a beginning token, and has a template."""
    root, rng = tmp_path_factory.mktemp("tasks"), random.Random(0)

    def words(least, most):
        return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))

    rows = [
        {"start": ["", "red ", words(1, 4)][i % 3], "question": words(2, 14), "story": words(1, 99)}
        | {"choices": [words(1, 3) for _ in range(4)], "answer": i % 4}
        for i in range(12)
    ]
    shared = {"dataset_path": "json", "test_split": "train", "doc_to_text": "Q: {{question}}\nA:"}
    files = {"data_files": str(hf.write_rows(root / "rows.jsonl", rows)), "cache_dir": str(root)}
    for name, own in TASKS.items():
        settings = shared | {"task": name, "dataset_kwargs": files} | own
        (root / f"{name}.yaml").write_text(json.dumps(settings))
    group = {"group": "both", "task": ["choose", "complete"]}
    group["aggregate_metric_list"] = [{"metric": "acc"}]
    (root / "both.yaml").write_text(json.dumps(group))

    model = hf.changed(hf.LLAMA, root / "model", max_position_embeddings=CONTEXT)
    size = json.loads((model / "config.json").read_text())["vocab_size"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=special)
    pairs = [a + b for a in WORDS for b in WORDS]
    tokenizer.train_from_iterator([" ".join([*WORDS * 9, *pairs]), "Q:\nA: It is u a s"], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    assert tokenizer.get_vocab_size() == size
    tokenizer.save(str(model / "tokenizer.json"))
    config = dict(zip(["pad_token", "bos_token", "eos_token"], special, strict=True))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= {"chat_template": "{{ bos_token }}" + hf.SHORT}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    return root


def ours(folder, *keys):
    places = f"load_parameters_path={folder}/model", f"task_include_path={folder}"
    return helpers.maxtext("eval", *places, f"output_file={folder}/scores.json", *keys)


def assert_equal_to_theirs(folder, tasks, **options):
    pytest.importorskip("torch")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    manager = TaskManager(include_path=folder, include_defaults=False)
    peer = HFLM(str(folder / "model"), dtype="float32", device="cpu")
    with mock.patch("lm_eval.evaluator.add_env_info"):  # It runs `pip list`.
        theirs = lm_eval.simple_evaluate(peer, tasks=tasks, task_manager=manager, **options)
    found = json.loads((folder / "scores.json").read_text())
    assert found["results"].keys() == theirs["results"].keys()
    for name, samples in theirs["samples"].items():
        own, expected = ([x["resps"] for x in each] for each in (found["samples"][name], samples))
        if name == "write":
            assert own == expected
            assert len({text for ((text,),) in own}) > 2
        else:
            np.testing.assert_allclose(own, expected, rtol=1e-5, atol=1e-4)
    for name, scores in theirs["results"].items():
        for metric, value in scores.items():
            expected = value if isinstance(value, str) else pytest.approx(value, rel=1e-3)
            assert found["results"][name][metric] == expected


def test_all_three_kinds_of_request_with_examples_and_a_group(folder):
    result = ours(folder, f"tasks=both,{folder}/write.yaml,read", "num_fewshot=5").succeeded()
    assert_equal_to_theirs(folder, ["both", "write", "read"], num_fewshot=5)
    assert "requests of choose lose their first tokens" in result.log
    assert "num_fewshot=5 does not apply to read" in result.log
    assert all(line.startswith("|") for line in result.out.splitlines() if line)


def test_as_a_chat_with_a_system_prompt(folder):
    keys = "use_chat_template=True", "system_prompt=red fish", "num_fewshot=1", "task_limit=6"
    ours(folder, "tasks=[choose,write]", *keys).succeeded()
    options = {"apply_chat_template": True, "system_instruction": "red fish"}
    assert_equal_to_theirs(folder, ["choose", "write"], num_fewshot=1, limit=6, **options)


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"unsafe_code": True, "dataset_path": "/absent"}, "", "write would run code"),
        ({"metric_list": [{"metric": "code_eval"}]}, "", "write would run code"),
        ({"generation_kwargs": {"num_beams": 4}}, "", "write generates with {'num_beams': 4}"),
        ({"generation_kwargs": {"max_gen_toks": 96}}, "", "raise max_target_length"),
        ({"dataset_kwargs": {"data_files": "/absent.jsonl"}}, "", "cannot be loaded: FileNotFound"),
        ({"doc_to_text": "{{absent}}"}, "", "'absent' is undefined"),
        ({"task": None}, "", "has no name"),
        ({}, "num_fewshot=50", "lm-eval cannot run write"),
        ({}, "decode_sampling_top_k=3", "decode_sampling_top_k does not apply to tasks"),
    ],
)
def test_refusals(changes, keys, message, folder, tmp_path):
    settings = json.loads((folder / "write.yaml").read_text()) | changes
    (path := tmp_path / "changed.yaml").write_text(json.dumps(settings))
    assert message in ours(folder, f"tasks={path}", *keys.split()).refusal()
