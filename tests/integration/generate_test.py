"""`maxtext generate`, on one prompt and on files. tests/inference has the engine's own tests."""

import pytest

from tests import helpers
from tests import huggingface as hf

ANSWER = "été → ok"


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
