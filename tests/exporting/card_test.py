"""The model card of an export."""

import json

import hypothesis
import pytest
import yaml
from huggingface_hub import ModelCard
from hypothesis import strategies
from markdown_it import MarkdownIt

from maxtext.checkpoints.source import OrbaxSource
from maxtext.commands.export import publishing
from tests import helpers, hub
from tests import huggingface as hf

FIXTURES = hf.ROOT.parents[1] / "fixtures"
NAME = "<b>*a*"
TEMPLATE = hf.SHORT + "{# \n```\n---\n<script> #}"


def card_of(source, folder, *keys):
    return ModelCard.load(hf.export(source, folder, *keys) / "README.md")


def keys_in(card):
    blocks = [x.content for x in MarkdownIt().parse(card.text) if x.info == "yaml"]
    return {key: value for block in blocks for key, value in yaml.safe_load(block).items()}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A run from a model on the hub, and the card of its export."""
    root, patch = tmp_path_factory.mktemp("private"), pytest.MonkeyPatch()
    rows = hf.write_rows(root / "rows.jsonl", [{"tokens": [5, 6, i, 7]} for i in range(64)])
    (root / "keys.yml").write_text(json.dumps({"chat_template": TEMPLATE, "run_name": NAME}))
    with patch.context() as patched, hub.in_this_process(hf.LLAMA, root / "hub", patched):
        helpers.maxtext(
            *("sft", root / "keys.yml", "load_parameters_path=us/tiny", f"train_files={rows}"),
            *(f"eval_files={rows}", "eval_interval=2", "steps=2", "max_target_length=8"),
            *("per_device_batch_size=1", "learning_rate=1e-05", f"base_output_directory={root}"),
            *(f"hf_access_token={hub.TOKEN}", "save_checkpoint_on_start=False"),
        ).succeeded()
        return root / NAME, card_of(root / NAME, root / "out")


def test_it_has_the_base_the_data_the_keys_and_the_losses(tuned):
    run, card = tuned
    record = OrbaxSource(str(run)).record
    assert (card.data.base_model, card.data.library_name) == ("us/tiny", "transformers")
    assert hub.COMMIT in card.text
    assert record.data["tokens"] in card.text
    assert f"| Training loss, at step 1 | {record.results['loss']:.4f} |" in card.text
    assert f"| Evaluation loss, at step 1 | {record.results['eval_loss']:.4f} |" in card.text
    keys = keys_in(card)
    assert (keys["learning_rate"], keys["train_files"]) == (1e-5, ".../rows.jsonl")
    assert "adam_b1" not in keys


def test_it_has_no_private_path_or_secret_and_a_users_text_stays_text(tuned):
    run, card = tuned
    assert str(run.parent.parent) not in card.content
    assert hub.TOKEN not in card.content
    assert (keys_in(card)["chat_template"], keys_in(card)["run_name"]) == (TEMPLATE, NAME)
    page = MarkdownIt().render(card.text)
    assert not any(markup in page for markup in ("<b>", "<script>", "<em>", "<hr"))


def test_an_older_checkpoint_is_said_to_have_no_losses(tmp_path):
    card = card_of(FIXTURES / "checkpoint_v2/1/items", tmp_path, "export_format=gguf")
    assert (card.data.base_model, card.data.library_name) == (None, "gguf")
    for fact in "records no losses", "step 1", "from random weights":
        assert fact in card.text


def test_a_local_model_is_named_but_not_as_a_base_on_the_hub(tmp_path):
    card = card_of(hf.LLAMA, tmp_path, "rope_max_timescale=5")
    assert card.data.base_model is None
    assert "`.../hf_tiny_llama`" in card.text
    assert keys_in(card) == {"rope_max_timescale": 5}


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("data/chats.jsonl", "data/chats.jsonl"),
        ("/home/a b/x*.jsonl,0.3;~/y/z.csv,0.7", ".../x*.jsonl,0.3;.../z.csv,0.7"),
        ("gs://ours/runs/chat/checkpoints/7/items", ".../chat/checkpoints/7/items"),
        ("https://me:word@host/d/x.parquet?X-Signature=a/b", ".../x.parquet"),
        ("https://me:word@host", ".../"),
        ("--xla_dump_to=/home/me/dump --other", "--xla_dump_to=.../dump --other"),
        ({"hf_access_token": "x", "a": ["../../me/b", "hf_" + "x" * 34]}, {"a": [".../b", "..."]}),
    ],
)
def test_what_is_shown_of_a_value(value, shown):
    assert publishing.public(value) == shown


@hypothesis.given(strategies.text("`~-#*<>[]|\\&;:/?=@ \n\r\x85é", min_size=1))
def test_any_text_stays_text(text):
    publishing.public(text)
    (block,) = MarkdownIt().parse(publishing.yaml_block({"key": text}))
    assert yaml.safe_load(block.content) == {"key": text}
    _, line, _ = MarkdownIt().parse(f"a {publishing.code(text)}")
    assert [part.type for part in line.children] == ["text", "code_inline"]
