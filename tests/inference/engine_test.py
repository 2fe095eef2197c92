"""The engine: batches, forks, shared prefixes and meshes change no answer."""

import contextlib
import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext.data.batch import pack_chains
from maxtext.errors import Overflow
from maxtext.inference.capacity import Buckets, Capacity, fewest_pages
from maxtext.inference.decoder import PAGE, Decoder
from maxtext.inference.engine import Drawing, Engine
from maxtext.inference.requests import Request
from maxtext.inference.sampling import Sampler
from tests import helpers

TEXT = np.random.default_rng(0).integers(256, size=6 * PAGE).tolist()
DRAWING = Drawing(Sampler(temperature=1.5, top_p=0.95), stop_tokens=tuple(range(8)), seed=3)
CAPACITY = Capacity(rows=6, pages=33, row_pages=8, buckets=Buckets(rows=(1, 4), chunks=(32,)))
REQUESTS = [
    Request(TEXT[:5], 9),
    Request(TEXT[: 2 * PAGE + 7], 70, answers=4),  # It forks within a page.
    Request(TEXT[7:8], 3, answers=3),  # Nothing is prefilled, and some answers wait for rows.
    Request(TEXT[: PAGE + 1], 1, answers=2),  # It forks between pages.
    Request([*TEXT[: 2 * PAGE], 9, 9, 9], 12),
    Request(TEXT[40:60], 80, answers=8),
    Request(TEXT[9:11], 20),
]


@functools.cache
def tiny(keys="", **shape):
    """A model whose norms and adapters act, unlike the initial ones; its parameters; its mesh."""
    rng = np.random.default_rng(1)

    def disturbed(x):
        return jax.device_put(np.asarray(x) + 0.1 * rng.standard_normal(x.shape, "f"), x.sharding)

    with jax.set_mesh(mesh := helpers.mesh(**shape)):
        model = helpers.model(*keys.split())
        return model, jax.tree.map(disturbed, model.initial_params(3, mesh)), mesh


@contextlib.contextmanager
def started(capacity=CAPACITY, drawing=DRAWING, setup=None):
    model, params, mesh = setup or tiny()
    with jax.set_mesh(mesh):
        yield Engine(decoder := Decoder(model), decoder.prepare(params), capacity, drawing)


def generate(requests, *arguments, **options):
    with started(*arguments, **options) as engine:
        return engine.generate(requests), engine.counts


def alone(answer):
    """The answer in a cache of its own, which forks and shares nothing."""
    with started() as engine:
        own = engine.add(dataclasses.replace(answer.request, answers=1))[0]
        own.request_number, own.number = answer.request_number, answer.number  # Its draws' key.
        engine.generate([])
    return own


def assert_equal(answers, expected):
    for answer, other in zip(answers, expected, strict=True):
        assert (answer.tokens, answer.finish_reason) == (other.tokens, other.finish_reason)
        np.testing.assert_allclose(answer.logprobs, other.logprobs, atol=2e-5)


@contextlib.contextmanager
def compilations():
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_batch_with_forks_and_refills_gives_what_each_answer_gives_alone():
    answers, counts = generate(REQUESTS)
    assert_equal(answers, map(alone, answers))
    assert {answer.finish_reason for answer in answers} == {"stop_token", "length"}
    assert len({tuple(answer.tokens) for answer in answers}) == len(answers) == 20
    assert counts.peak_rows == CAPACITY.rows
    assert counts.drawn_tokens == sum(len(answer.tokens) for answer in answers)
    for answer in answers:
        *others, is_last = [token in DRAWING.stop_tokens for token in answer.tokens]
        assert not any(others)
        assert is_last or len(answer.tokens) == answer.request.max_new_tokens


def around_pages(most):
    return st.builds(lambda n, d: max(1, n * PAGE + d), st.integers(0, most), st.integers(-1, 3))


@settings(max_examples=25)
@given(
    st.lists(
        st.builds(
            lambda start, length, *rest: Request(TEXT[start : start + length], *rest),
            st.sampled_from([0, 0, 1, 2]),
            around_pages(3),
            st.integers(1, 4),
            st.integers(1, 7),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_a_cache_with_room_for_one_long_answer_changes_none(requests):
    capacity = dataclasses.replace(CAPACITY, rows=4, pages=6)
    assert max(map(fewest_pages, requests)) <= capacity.pages
    assert_equal(generate(requests, capacity)[0], generate(requests)[0])


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ("lora.enable_lora=True lora.lora_rank=4", {"fsdp": 2, "tensor": 2}),
        ("attention_type=local_sliding sliding_window_size=9 scan_layers=False", {}),
        helpers.slow("", {"data": 2, "context": 2}),
    ],
)
def test_logprobs_are_those_of_the_training_forward_pass(keys, shape):
    model, params, mesh = setup = tiny(keys, **shape)
    answers, _ = generate(REQUESTS[:3], dataclasses.replace(CAPACITY, rows=4), setup=setup)
    rows = [[np.array([*own.request.prompt, *own.tokens])] for own in answers]
    with jax.set_mesh(mesh):
        batch = pack_chains(rows, 4 * PAGE)
        whole = jax.jit(lambda p: jax.nn.log_softmax(helpers.logits(model.output(p, batch))))(
            params
        )
    for logprobs, own in zip(np.asarray(whole), answers, strict=True):
        at = len(own.request.prompt) - 1 + np.arange(len(own.tokens))
        np.testing.assert_allclose(own.logprobs, logprobs[at, own.tokens], atol=5e-5)


def test_a_mesh_gives_what_one_device_gives():
    keys, capacity = "lora.enable_lora=True lora.lora_rank=4", dataclasses.replace(CAPACITY, rows=4)
    sharded, _ = generate(REQUESTS[:3], capacity, setup=tiny(keys, fsdp=2, tensor=2))
    assert_equal(sharded, generate(REQUESTS[:3], capacity, setup=tiny(keys))[0])


@pytest.mark.parametrize("answers", [6, 20])
def test_a_prompt_is_prefilled_once_and_stored_once_for_all_of_its_answers(answers):
    _, counts = generate([Request(TEXT[: 5 * PAGE + 10], 4, answers)])
    assert counts.prefilled_tokens == 5 * PAGE + 9
    assert counts.peak_pages == 5 + CAPACITY.rows + (answers > CAPACITY.rows)


def test_prompts_share_the_whole_pages_of_a_prefix():
    requests = [Request([*TEXT[: 4 * PAGE + 2], n, n], 4) for n in range(15)]
    _, counts = generate(requests)
    assert counts.prefilled_tokens == 4 * PAGE + 15 * 3
    assert counts.peak_pages == 4 + CAPACITY.rows
    assert counts.peak_pages < Capacity.for_requests(requests, CAPACITY.rows).pages < 20


def test_a_request_that_continues_an_answer_prefills_only_the_rest():
    drawing = dataclasses.replace(DRAWING, stop_tokens=())
    with started(drawing=drawing) as engine:
        (first,) = engine.generate([Request(TEXT[:10], 2 * PAGE)])
        (second,) = engine.generate([Request(TEXT[:10] + first.tokens + TEXT[:3], 5)])
    assert engine.counts.prefilled_tokens == 9 + 12
    fresh, _ = generate([Request([1], 1), second.request], drawing=drawing)
    assert_equal([second], fresh[1:])


def test_an_answer_that_is_cut_gives_its_row_to_the_next():
    with started(dataclasses.replace(CAPACITY, rows=1)) as engine:
        first, second = engine.add(Request(TEXT[40:60], 80, answers=2))
        assert engine.advance(steps=3) == [first]
        engine.cut(first, 2, "stop_string")
        assert engine.advance(steps=3) == [second]
    assert (len(first.tokens), len(first.logprobs), first.finish_reason) == (2, 2, "stop_string")


def test_a_prompt_compiles_two_programs_and_new_weights_or_draws_none():
    model, params, mesh = tiny("base_mlp_dim=48")
    other_params = jax.tree.map(lambda x: x * 2, params)

    def tokens(length, params, **draws):
        requests, drawing = [Request(TEXT[:length], 70)], Drawing(Sampler(1.0), **draws)
        capacity = Capacity.for_requests(requests, 32)
        return tuple(generate(requests, capacity, drawing, (model, params, mesh))[0][0].tokens)

    with compilations() as names:
        first = tokens(20, params)
    assert [name for name in names if "zeros" not in name] == ["jit(prefill)", "jit(decode)"]
    with compilations() as names:
        others = tokens(20, other_params), tokens(20, params, step=1), tokens(20, params, seed=1)
        assert len({first, *others, tokens(9, params), tokens(20, params)}) == 5
    assert not names


def test_prefill_is_padded_little_and_takes_few_sizes():
    capacity = Capacity(1, 1, 1)
    for tokens in range(1, 1100):
        sizes = capacity.chunks_for(tokens)
        assert sum(sizes[:-1]) < tokens <= sum(sizes) <= 1.34 * tokens + 64
        assert len(set(sizes) - {512}) <= 2


def test_logits_that_are_not_finite_raise_overflow():
    model, params, mesh = tiny()
    head = jax.tree.map(lambda x: np.sign(x) * np.float32(3e38), params["decoder"]["logits_dense"])
    params = params | {"decoder": params["decoder"] | {"logits_dense": head}}
    with pytest.raises(Overflow):
        generate(REQUESTS[:1], setup=(model, params, mesh))


@pytest.mark.parametrize("bad", [Request([], 1), Request([1], 0), Request([1], 8 * PAGE + 1)])
def test_a_request_that_could_never_end_is_refused(bad):
    with pytest.raises(ValueError, match=r"needs a prompt|do not fit"):
        generate([bad])
