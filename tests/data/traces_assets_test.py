"""The reference traces, from their text, with the tokenizer that the hub has."""

import collections

import numpy as np
import pytest

from maxtext.data import trees
from maxtext.data.conversations.chat import Chat
from maxtext.data.text import parallel_traces
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from tests import huggingface as hf


@pytest.fixture(scope="module")
def tokenizer():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Tokenizer(TokenizerConfig("huggingface", name, added=tuple(parallel_traces.TAGS)))


@pytest.mark.parametrize("case", hf.tree_cases(), ids=lambda case: case["name"])
def test_the_same_tokens_and_labels(tokenizer, case):
    assert tokenizer.added == case["tag_ids"]
    (path,) = Chat(tokenizer, completion_only=True).from_text(case["text"], collections.Counter())
    assert path.tokens.tolist() == case["text_ids"]
    path = trees.TokenPath(
        *(np.delete(x, case["deviations"]["dropped_text_indices"]) for x in path)
    )
    ours = trees.merge(parallel_traces.branch(path, tokenizer.added, True)).cut(case["max_length"])
    assert np.where(ours.weights, ours.tokens, -100).tolist() == case["labels"]
