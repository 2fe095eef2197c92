"""A tiny model that writes the tags of threads, with its tokenizer."""

import functools

import jax
import numpy as np

from maxtext.data.text import parallel_traces
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from maxtext.inference.engine import Drawing
from maxtext.inference.sampling import Sampler
from maxtext.inference.threads import Syntax
from maxtext.models import params
from tests import helpers

TOKENIZER = Tokenizer(TokenizerConfig("bytes", added=tuple(parallel_traces.TAGS)))
SYNTAX = Syntax(TOKENIZER)
DRAWING = Drawing(Sampler(0.8, tempers_logprobs=True), stop_tokens=(ord("."),), seed=1)
# What the model likes to write after each token. Its tags are often out of place.
FOLLOWERS = {
    "\n": "a<Outlines><Outlines><Outlines>",
    "<Outlines>": "<Outline>",
    "<Outline>": "123",
    **dict.fromkeys("123", ":"),
    ":": "aa<Outline><Outline></Outlines></Outlines>",
    "a": "a" * 20 + "</Thread>" * 30 + "\n" * 20 + "...",
    **dict.fromkeys(["</Outlines>", "</Thread>"], "a\n"),
}


def ids(own):
    return TOKENIZER.encode_marked([own])[0]


@functools.cache
def tagger(*keys):
    """A model that follows that table, give or take what its random blocks make of the context."""
    model = helpers.model(*keys, "vocab_size=272")
    table, head = np.zeros((272, 32), "f"), np.zeros((32, 272), "f")
    for index, (token, followers) in enumerate(FOLLOWERS.items()):
        table[ids(token), index] = 100
        counts = np.bincount(ids(followers), minlength=272)
        head[index] = np.where(counts, 20 + np.log(np.maximum(counts, 1)), 0) / 32**0.5
    head[len(FOLLOWERS) :] = 5 * np.random.default_rng(0).standard_normal(
        (32 - len(FOLLOWERS), 272)
    )
    own = params.unflatten({params.EMBEDDING: table, params.HEAD: head})
    return model, params.merge(model.initial_params(0, helpers.mesh()), jax.device_put(own))
