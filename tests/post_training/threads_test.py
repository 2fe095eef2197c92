"""Threads fork at outlines, see no sibling, and are trained in the context that they had."""

import functools
import json
import re

import jax
import numpy as np
import pytest

from maxtext.data.answers import AnswerLayout
from maxtext.inference import text
from maxtext.inference.capacity import Buckets, Capacity
from maxtext.inference.continuing import ContinuingEngine
from maxtext.inference.decoder import Decoder
from maxtext.inference.engine import Engine
from maxtext.inference.requests import Request
from maxtext.inference.threads import MAX_THREADS, with_threads
from maxtext.training.objectives import policy, scoring
from maxtext.training.rl.experience import Episode
from tests import helpers
from tests import huggingface as hf
from tests.post_training.cases import Rl
from tests.post_training.threads import DRAWING, SYNTAX, TOKENIZER, ids, tagger

LIMIT = 150
OUTLINES = "<Parallel><Outlines><Outline>1: a</Outline><Outline> 2.1 : b</Outline></Outlines>"


@pytest.fixture
def one_device():
    with jax.set_mesh(helpers.mesh()):
        yield


def engine(rows=8, syntax=SYNTAX):
    decoder, capacity = Decoder(tagger()[0]), Capacity(rows, 4 + 6 * rows, 8, Buckets((), (32,)))
    make = functools.partial(Engine, decoder, decoder.prepare(tagger()[1]), capacity)
    return with_threads(make, DRAWING, syntax)


REQUESTS = [Request(ids("a" * 70 + "\n"), LIMIT, 24), Request(ids(OUTLINES), 60, 4)]


@functools.cache
def drawn():
    return engine().generate(REQUESTS)


def test_any_tags_end_within_the_limit_and_blocks_are_joined_in_order(one_device):
    answers = drawn()
    assert {own.finish_reason for own in answers} == {"stop_token", "stop_in_thread", "length"}
    assert max(len(own.blocks) for own in answers) > 1
    for answer in answers:
        assert len(answer.logprobs) == len(answer.tokens) <= answer.request.max_new_tokens
        for block in answer.blocks:
            before = TOKENIZER.show([*answer.request.prompt, *answer.tokens[: block[0][0]]])
            assert before.endswith("</Outlines>\n")
            numbers = re.findall(r"<Outline> ?([\d.]+) ?:", before.rpartition("<Outlines>")[2])
            threads = [TOKENIZER.show(answer.tokens[start:stop]) for start, stop in block]
            pattern = re.compile(r"<Thread>\n([\d.]+):.+</Thread>", re.DOTALL)
            assert [pattern.fullmatch(own)[1] for own in threads] == list(dict.fromkeys(numbers))
            assert [start for start, _ in block[1:]] == [stop for _, stop in block[:-1]]
            assert answer.tokens[block[-1][1]] == ord("\n")
        assert (answer.critical_path < len(answer.tokens)) == any(x[1:] for x in answer.blocks)


def test_the_trainer_gives_each_drawn_token_the_samplers_log_probability(one_device):
    answers = drawn()
    layout = AnswerLayout(1, len(answers), 1, LIMIT, 71 + 2 * LIMIT, 64, 4, [], [policy.SAMPLED])
    episodes = [Episode(x.tokens, x.logprobs, sorted(x.forced), x.blocks, 0) for x in answers]
    pairs = zip(episodes, answers, strict=True)
    batch, _ = layout.pack([[own.scored(np.array(x.request.prompt))] for own, x in pairs])
    assert batch.extras["lengths"][0].tolist() == [len(x.tokens) - len(x.forced) for x in answers]
    logprobs = scoring.scorer(tagger()[0], 0.8)(tagger()[1], batch)
    np.testing.assert_allclose(logprobs, batch.extras[policy.SAMPLED], atol=1e-4)

    # The same tokens as one chain, in which threads see their siblings, are scored otherwise.
    for own in episodes:
        own.blocks = []
    pairs = zip(episodes, answers, strict=True)
    chains, _ = layout.pack([[own.scored(np.array(x.request.prompt))] for own, x in pairs])
    logprobs = scoring.scorer(tagger()[0], 0.8)(tagger()[1], chains)
    assert abs(logprobs - chains.extras[policy.SAMPLED]).max() > 1e-2


def test_an_answer_does_not_depend_on_the_rows_and_is_the_plain_one_until_it_forks(one_device):
    decoder = Decoder(tagger()[0])
    of_a_chat = functools.partial(ContinuingEngine, decoder, decoder.prepare(tagger()[1]), 320)
    for other in engine(rows=2), with_threads(of_a_chat, DRAWING, SYNTAX):
        assert [own.tokens for own in other.generate(REQUESTS)] == [own.tokens for own in drawn()]
    for plain, own in zip(engine(syntax=None).generate(REQUESTS[:1]), drawn(), strict=False):
        size = min(own.forced, default=len(own.tokens))
        assert plain.tokens[:size] == own.tokens[:size]


def test_the_text_has_no_stop_token_and_a_stop_string_frees_the_threads(one_device):
    for stops in (), ["\n2:"]:
        running, texts = engine(), {}
        answers = [answer for request in REQUESTS for answer in running.add(request)]
        for answer, new in text.run(running, TOKENIZER, stops, streams=False):
            texts[answer] = texts.get(answer, "") + new
        for answer, whole in zip(answers, drawn(), strict=True):
            written = [x for x in whole.tokens if x != ord(".")]
            expected = TOKENIZER.show(written).replace("21:", "2.1:")
            assert texts[answer] == (expected.partition(stops[0])[0] if stops else expected)


@pytest.mark.parametrize(
    ("own", "numbers"),
    [
        (OUTLINES, ["1", "2.1"]),
        ("<Outlines><Outline>2:<Outline>a:<Outline>2:<Outline>1</Outlines>", ["2"]),
        ("<Outline>1:</Outlines>", []),
        (OUTLINES + "</Outlines>", []),
        (
            "<Outlines>"
            + "".join(f"<Outline>{n}:" for n in range(MAX_THREADS + 1))
            + "</Outlines>",
            [],
        ),
    ],
    ids=range(5),
)
def test_the_numbers_of_outlines(own, numbers):
    assert SYNTAX.numbers(ids(own)) == numbers


KEYS = "parallel_threads=True", "tokenizer_type=bytes"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Random weights, so a thread runs to its share of the limit."""

    def grow(tensors):
        for name in "model.embed_tokens.weight", "lm_head.weight":
            tensors[name] = np.resize(tensors[name], (256, 64))

    folder = tmp_path_factory.mktemp("threads") / "model"
    return f"load_parameters_path={hf.with_tensors(hf.LLAMA, folder, grow, vocab_size=256)}"


def test_generate_reports_the_critical_path(model, tmp_path):
    rows, out = hf.write_rows(tmp_path / "in.jsonl", [{"prompt": OUTLINES}]), tmp_path / "out.jsonl"
    keys = model, *KEYS, f"input_file={rows}", f"output_file={out}", "max_new_tokens=40"
    log = helpers.maxtext("generate", *keys, "stop_tokens=[]").succeeded().log
    line = json.loads(out.read_text())
    assert re.fullmatch(r"(?s)\n<Thread>\n1:.+<Thread>\n2\.1:.+\n</Parallel>", line["completion"])
    total, critical = line["total_tokens"], line["critical_path_tokens"]
    assert critical < total == len(line["completion_tokens"]) <= 40
    assert f"Of {total} tokens in total, {critical} are on the critical path" in log
    refusal = helpers.maxtext("generate", *keys, "stop_tokens=[]", "fork_threads=False").refusal()
    assert "fork_threads=True, and not False" in refusal


@pytest.mark.slow
def test_rl_trains_threads_with_the_latency_reward(model, tmp_path):
    rows = hf.write_rows(tmp_path / "outlines.jsonl", [{"prompt": OUTLINES}])
    (code := tmp_path / "code.py").write_text(
        "def right(completion_ids): return [1 - 2 * (i % 2) for i in range(len(completion_ids))]"
    )
    run = Rl(tmp_path).train(
        *(model, *KEYS, f"train_files={rows}", "batch_size=1", "rl.latency_reward=0.5"),
        *(f"reward_functions_path={code}", "reward_functions=right", "stop_tokens=[]"),
        *("max_prefill_predict_length=24", "max_target_length=64", "enable_checkpointing=False"),
    )
    assert max(run.values("sampling/logprob_difference")) < 1e-5
    assert min(run.values("learning/raw_grad_norm")) > 0
    assert run.values("rewards/score/mean")[0] == pytest.approx(0.5 * 0.2 / 2)
    assert (
        run.values("completions/mean_critical_path")[0] < run.values("completions/mean_length")[0]
    )
