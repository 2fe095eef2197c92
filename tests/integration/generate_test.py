"""`maxtext generate`, and its cache."""

import collections

import numpy as np
import pytest

from maxtext.inference.decode import Decoding
from maxtext.inference.sampling import Sampler
from tests import helpers
from tests import huggingface as hf

ANSWER = "été → ok"


@pytest.mark.parametrize(
    "change", ["ici_tensor_parallelism=2", "attention_type=local_sliding sliding_window_size=9"]
)
def test_the_cache_gives_the_logits_of_the_whole_row(change):
    ids = np.random.default_rng(0).integers(0, 128, 140).tolist()

    def cached(model, params):
        decoding = Decoding(model, params, len(ids))
        return [decoding.feed(ids[:135]), *(decoding.feed([token]) for token in ids[135:])]

    whole = hf.logits(hf.QWEN3, hf.chains([ids]), *change.split())[0]
    np.testing.assert_allclose(
        hf.on_weights(hf.QWEN3, cached, *change.split()), whole[134:], atol=1e-4
    )


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    run = helpers.Run(tmp_path_factory.mktemp("run"))
    rows = [{"messages": hf.turns("hi", ANSWER)}] * 8
    hf.fine_tune(run, rows, "steps=60", "num_epoch=60", "learning_rate=0.02").succeeded()
    return lambda *keys: helpers.maxtext("generate", f"load_parameters_path={run.items(59)}", *keys)


def test_a_chat_turn_is_answered_with_the_template_that_was_trained(generate):
    assert generate("prompt=hi", "use_chat_template=True").succeeded().out == ANSWER + "\n"
    assert generate("prompt=hi", "use_chat_template=True", "max_new_tokens=3").out == "ét\n"


def test_a_draw_follows_its_seed(generate):
    hot = "decode_sampling_strategy=weighted", "decode_sampling_temperature=9", "max_new_tokens=9"
    first, again, other = (generate(*hot, f"init_weights_seed={n}").out for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("decode_sampling_temperature=0.5", "needs decode_sampling_strategy=weighted"),
        ("decode_sampling_strategy=nucleus", "needs decode_sampling_nucleus_p"),
        ("decode_sampling_top_k=5", "needs decode_sampling_strategy=topk"),
        ("max_new_tokens=2000000", "the limit of 1,048,576"),
    ],
)
def test_refusals(generate, key, message):
    assert message in generate(key).refusal()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "odds"),
    [
        (1, 0, 1, [1, 5, 3, 1]),
        (0.5, 0, 1, [1, 25, 9, 1]),
        (1, 2, 1, [0, 5, 3, 0]),
        (1, 0, 0.4, [0, 1, 0, 0]),
    ],
)
def test_draws_have_the_right_odds(temperature, top_k, top_p, odds):
    draw = Sampler(temperature, top_k, top_p, np.random.default_rng(0))
    counts = collections.Counter(draw(np.log([1, 5, 3, 1])) for _ in range(4000))
    np.testing.assert_allclose(
        [counts[i] / 4000 for i in range(4)], np.divide(odds, sum(odds)), atol=0.03
    )
