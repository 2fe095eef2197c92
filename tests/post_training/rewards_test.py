"""Reward functions are called as TRL and MaxText call them, and their faults are named."""

import asyncio
import dataclasses
import types

import numpy as np
import pytest

from maxtext.configs import loader
from maxtext.data.datasets.prompts import Prompt
from maxtext.errors import UserError
from maxtext.inference.requests import Answer, Request
from maxtext.io import user_code
from maxtext.training.rl.advantages import Shaping
from maxtext.training.rl.built_in import BuiltInRewards
from maxtext.training.rl.rewards import Completion, RewardFunction, Rewards
from tests import huggingface as hf

BUILT_IN = BuiltInRewards(
    **{x.name: getattr(loader.defaults(), x.name) for x in dataclasses.fields(BuiltInRewards)}
)


def completion(text, given="q", line=1, **columns):
    prompt = Prompt(np.array([1]), given, columns, f"a.jsonl, line {line}")
    return Completion(prompt, "rendered", Answer(Request([1], 9), 0, 0, list(text.encode())), text)


def score(completions, *functions):
    rewards = Rewards([RewardFunction(x.__name__, x) for x in functions], "the config")
    with rewards.event_loop:
        return rewards.score(completions, step=3, steps=10)


def test_each_kind_of_function_gets_its_own_arguments():
    seen = types.SimpleNamespace()

    def for_trl(prompts, completions, completion_ids, trainer_state, log_metric, level, **others):
        seen.trl = prompts[0], completions[0], completion_ids[0], trainer_state.global_step, level
        log_metric("mine", 7)
        completion_ids[0].clear()  # It is a copy.
        return np.array([1, 2])

    def for_maxtext(prompts, completions, tmvp_config, **others):
        seen.maxtext = prompts[0], completions[0], tmvp_config, others["completion_ids"][0]
        return (True, None)

    async def plain(completions):
        return (len(own[0]["content"]) for own in completions)

    completions = [completion("a", hf.turns("q"), level=5), completion("bc", hf.turns("q"))]
    scores = score(completions, for_trl, for_maxtext, plain)
    answer = {"role": "assistant", "content": "a"}
    assert seen.trl == (hf.turns("q"), [answer], [], 3, [5, None])
    assert seen.maxtext == ("rendered", "a", "the config", [97])
    assert scores == ({"for_trl": [1, 2], "for_maxtext": [1, None], "plain": [1, 2]}, {"mine": 7})


def test_maxtexts_functions_get_a_question_and_a_list_of_answers_from_any_row():
    def for_maxtext(question, answer, tmvp_config):
        return [(question, answer) == (["1+2?"], ['["3"]'])]

    for answer in 3, "so #### 3", '["3"]':
        assert score([completion("", "1+2?", answer=answer)], for_maxtext)[0]["for_maxtext"] == [1]


def test_an_async_function_keeps_its_event_loop_from_step_to_step():
    turn = asyncio.Semaphore(1)

    async def judge(text):
        async with turn:
            return await asyncio.sleep(0, len(text))

    async def judged(completions):
        return await asyncio.gather(*map(judge, completions))

    rewards = Rewards([RewardFunction("judged", judged)])
    with rewards.event_loop:
        for step in range(2):
            scores = rewards.score([completion("a"), completion("bc")], step, 2)
            assert scores.by_function == {"judged": [1, 2]}


def test_rewards_are_weighted_and_none_does_not_count():
    first = RewardFunction("first", lambda: [1, None, None], 2.0)
    rewards = Rewards([first, RewardFunction("second", lambda: [1, 1, None], -0.5)])
    assert rewards.totals(rewards.score([completion("a")] * 3, 0, 1)) == [1.5, -0.5, None]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1 / x for x in n]", r"raised ZeroDivisionError.*rewards.py, line 2.*, line 8$"),
        ("raise SystemExit(0)", r"raised SystemExit.*for the row at a.jsonl, line 7$"),
        ("return [1.0]", "returned 1 rewards for 2 completions, of .*line 7; a.jsonl, line 8"),
        ("return 1.0", "returned 1.0 for 2 completions"),
        ("return [0, float('nan')]", "gave NaN for the row at a.jsonl, line 8, to the .* 'b'"),
        ("return [float('inf'), 0]", "gave inf for the row at a.jsonl, line 7"),
        ("import numpy; return [numpy.ones(2), 0]", r"gave array\(.* for the row at .*, line 7"),
        ("return ['1', 0]", "gave '1' for the row at a.jsonl, line 7"),
    ],
)
def test_a_fault_names_the_function_and_the_row(body, message, tmp_path):
    (path := tmp_path / "rewards.py").write_text(f"def mine(n):\n    {body}\n")
    function = user_code.load("key", str(path)).function("mine")
    with pytest.raises(UserError, match=f"^the reward function mine {message}"):
        score([completion("a", line=7, n=1), completion("b", line=8, n=0)], function)


def test_a_file_that_cannot_be_used_is_named(tmp_path):
    (path := tmp_path / "rewards.py").write_text("import os\ndef mine(): pass\n")
    with pytest.raises(UserError, match=r"has no function 'min', only mine$"):
        user_code.load("key", str(path)).function("min")
    with pytest.raises(UserError, match="key: there is no file"):
        user_code.load("key", f"{path}x")
    path.write_text("def mine(:\n")
    with pytest.raises(UserError, match=r"key: running .* raised SyntaxError.*line 1"):
        user_code.load("key", str(path))


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("<reasoning>so</reasoning> <answer>18</answer>", '["18"]', 1.1),
        ("<reasoning>so</reasoning><answer>17</answer>", "Then.\n#### 18", 0.1),
        ("<answer>1</answer> or <answer> $1,800.0 </answer><reasoning></reasoning>", 1800, 1),
        (r"It is \boxed{\frac{1}{2}}.", "0.5", 1),
        (r"<answer>\boxed{x^{2} + 1}</answer>", "x^{2}+1", 1),
        ("<answer>x = 3 million dollars</answer>", "3,000,000", 1),
        ("<answer>2 x</answer>", "2", 0),
        ("<answer>1 or 2</answer>", "1", 0),
        ("<answer>1/0</answer>", "1", 0),
        ("<reasoning></reasoning><answer></answer> 18", "18", 0),
        ("<answer>" * 100_000 + r"\boxed{" * 100_000, "18", 0),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_built_in_rewards(text, answer, expected):
    rewards = Rewards(BUILT_IN.functions())
    scores = rewards.score([completion(text, hf.turns("q"), answer=answer)], 0, 1)
    assert rewards.totals(scores) == [pytest.approx(expected)]


def test_how_several_completions_solve_a_prompt():
    completions = [completion(f"<answer>{x}</answer>", answer="1") for x in (1, 2, 2, 3)]
    assert [BUILT_IN.solved(completions, x) for x in ("pass", "maj", "pass_at_1")] == [1, 0, 0.25]


def test_dapos_penalty_and_threadweavers_latency_reward():
    def answer(length, *blocks):
        return Answer(Request([1], 100), 0, 0, [0] * length, blocks=list(blocks))

    overlong = [Shaping(overlong_buffer=20).additions(answer(n), 0) for n in (80, 90, 100)]
    assert [own["overlong"] for own in overlong] == [0, -0.5, -1]
    small, large = answer(100, [(0, 12), (12, 52)]), answer(100, [(0, 42), (42, 84)])
    assert (small.critical_path, large.critical_path) == (90, 60)
    added = Shaping(latency_weight=0.5).additions
    latency = [added(*own)["latency"] for own in ((small, 1), (large, 1), (large, -1))]
    assert latency == pytest.approx([0.05, 0.1, 0])
