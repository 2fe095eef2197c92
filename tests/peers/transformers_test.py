"""transformers loads what we export. PyTorch is in no lock: `.ci/run pip` installs it for this."""

import json

import numpy as np
import pytest

from maxtext.data.text import parallel_traces
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from tests import corpora, helpers
from tests import huggingface as hf

torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
IDS = [np.arange(24) * 7]
STYLES = hf.STYLES | hf.STYLES_OF_OTHERS


def same_logits(items, folder):
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    logits = theirs(torch.tensor(np.array(IDS))).logits.detach().numpy()
    for path in items, folder:
        np.testing.assert_allclose(hf.logits(path, hf.chains(IDS)), logits, atol=1e-4)


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_after_pre_training(style, tmp_path):
    items = helpers.Run(tmp_path).train(*style.split(), "steps=2", "sharding_tolerance=1").items(1)
    same_logits(items, hf.export(items, tmp_path / "out"))


@pytest.mark.parametrize("source", hf.FAMILIES.values(), ids=hf.FAMILIES)
def test_the_export_of_each_family(source, tmp_path):
    folder = hf.export(source, tmp_path / "out", "max_target_length=64", "export_dtype=float32")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    row = json.loads((source / "expected.json").read_text())["rows"][0]
    tokens = torch.tensor([row["tokens"]])
    logprobs = theirs(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[:, 1:].T)
    np.testing.assert_allclose(logprobs.detach()[:, 0], row["logprobs"][1:], atol=1e-4, rtol=0)


def test_after_distilling(tmp_path):
    teacher, run = helpers.Run(tmp_path, "teacher").train("steps=1"), helpers.Run(tmp_path)
    keys = f"teacher_overrides.load_parameters_path={teacher.items(0)}", "base_emb_dim=16"
    helpers.maxtext("distill", *run.arguments(*keys, "steps=2")).succeeded()
    same_logits(run.items(1), hf.export(run.items(1), tmp_path / "out"))


def test_after_fine_tuning_with_tags_and_adapters(tmp_path):
    run, messages = helpers.Run(tmp_path), hf.turns("é?", hf.TRACE)
    keys = "parallel_threads=True", "lora.enable_lora=True", "lora.lora_rank=2", "num_epoch=16"
    hf.fine_tune(run, [{"messages": messages}], *keys, "steps=2").succeeded()
    same_logits(run.items(1), folder := hf.export(run.items(1), tmp_path / "out"))
    ours = Tokenizer(
        TokenizerConfig("bytes", chat_template=hf.SHORT, added=tuple(parallel_traces.TAGS))
    )
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ids = theirs.apply_chat_template(messages, return_dict=True)["input_ids"]
    assert [ids] == ours.encode_marked([ours.template.render(messages, False)])


def test_a_sentencepiece_tokenizer_that_is_unlike_llamas(tmp_path):
    path = corpora.write_sentencepiece(tmp_path / "model", 40, model_type="unigram")
    keys = "tokenizer_type=sentencepiece", f"tokenizer_path={path}", "steps=1"
    folder = hf.export(helpers.Run(tmp_path).train(*keys).items(0), tmp_path / "out")
    ours, texts = Tokenizer(TokenizerConfig("sentencepiece", str(path))), corpora.texts(9, seed=1)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    assert theirs == [ids[:-1].tolist() for ids in ours.encode(texts)]


@pytest.mark.parametrize("legacy", [True, False])
def test_a_folder_s_added_tokens_and_spaces_are_read_alike(legacy, tmp_path):
    corpora.write_sentencepiece(tmp_path / "tokenizer.model", **corpora.AS_LLAMA)
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "chat_template": hf.CHAT_ML}
    config["additional_special_tokens"] = ["<|im_end|>", "<|im_start|>"]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours, messages = Tokenizer(TokenizerConfig("sentencepiece", str(tmp_path))), hf.turns("a", "on")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = theirs.apply_chat_template(messages, return_dict=True)["input_ids"]
    assert [ids] == ours.encode_marked([ours.template.render(messages, False)])
