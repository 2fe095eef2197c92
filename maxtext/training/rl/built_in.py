"""MaxText's built-in rewards, for questions such as GSM8K's: the format, and the right answer."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from maxtext.data.conversations import questions
from maxtext.training.rl.rewards import Completion, RewardFunction

_BOXED = "\\boxed{"
_DECORATION = re.compile(r"\\(?:text|mathrm)\{|\\[,!;$%]|\{,\}|(?<=\d),(?=\d{3})|[$%{}]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
# A number or a fraction, and perhaps a unit. Longer ones would only be slow to compare.
_NUMBER = re.compile(r"([-+]?(?:\d{1,99}/[1-9]\d{0,99}|\d{1,99}\.?\d{0,99}|\.\d{1,99}))([a-z .]*)")
_MULTIPLES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}


@dataclasses.dataclass(frozen=True)
class BuiltInRewards:
    """Their settings, under the names of MaxText's keys. See `configs/post_training_keys.py`."""

    reward_exact_answer: float
    reward_white_space_format_match: float
    penalty_incorrect_answer: float
    reward_exact_format_match: float
    reward_partial_format_match: float
    penalty_incorrect_format: float
    reasoning_start_token: str
    reasoning_end_token: str
    reasoning_start_token_in_prompt: bool
    solution_start_token: str
    solution_end_token: str

    def functions(self) -> list[RewardFunction]:
        """Returns the three functions, under MaxText's names."""
        own = self.match_format_exactly, self.match_format_approximately, self.check_numbers
        return [RewardFunction(function.__name__, function) for function in own]

    # Each names tmvp_config, so that it is given a chat's completions as text.
    def match_format_exactly(self, completions: Sequence[str], tmvp_config: Any) -> list[float]:
        """Rewards both pairs of tags, in their order, around an answer that is not empty."""
        return [self.reward_exact_format_match * self.has_format(text) for text in completions]

    def match_format_approximately(
        self, completions: Sequence[str], tmvp_config: Any
    ) -> list[float]:
        """Rewards each tag that comes just once, and penalises each other."""
        scores = self.penalty_incorrect_format, self.reward_partial_format_match
        given = self.reward_partial_format_match * self.reasoning_start_token_in_prompt
        return [
            given + sum(scores[text.count(tag) == 1] for tag in self._tags) for text in completions
        ]

    def check_numbers(
        self, completions: Sequence[str], answer: Sequence[Any], tmvp_config: Any
    ) -> list[float]:
        """Rewards the right answer."""
        return list(map(self._of_answer, map(self.answer_in, completions), answer))

    def _of_answer(self, guess: str | None, answer: Any) -> float:
        if answer is None:
            raise ValueError('this row has no "answer"')
        if guess is None:
            return self.penalty_incorrect_answer
        right = questions.right_answers(answer)
        if guess not in right and guess in map(str.strip, right):
            return self.reward_white_space_format_match
        return (
            self.reward_exact_answer if _is_among(guess, right) else self.penalty_incorrect_format
        )

    @property
    def _tags(self) -> list[str]:
        tags = [self.reasoning_end_token, self.solution_start_token, self.solution_end_token]
        return tags if self.reasoning_start_token_in_prompt else [self.reasoning_start_token, *tags]

    def has_format(self, text: str) -> bool:
        """Returns whether the tags come in their order, with something between the last two."""
        *others, last = self._tags
        for tag in others:
            text = text.partition(tag)[2]
        return last in text[1:]

    def answer_in(self, text: str) -> str | None:
        """Returns the last answer in its tags, or the last box in that or in the text; or None."""
        before, is_closed, _ = text.rpartition(self.solution_end_token)
        _, is_opened, inside = before.rpartition(self.solution_start_token)
        inside = inside.partition(self.solution_end_token)[0] if is_closed and is_opened else ""
        return _last_box(inside or text) or inside.strip() or None

    def solved(self, completions: Sequence[Completion], mode: str) -> float:
        """Returns whether a prompt's completions solve it, or for pass_at_1 the share that do."""
        right = questions.right_answers(completions[0].prompt.columns["answer"])
        guesses = [self.answer_in(own.text) for own in completions]
        if mode == "maj":
            guesses = [collections.Counter(guesses).most_common(1)[0][0]]
        hits = [guess is not None and _is_among(guess, right) for guess in guesses]
        return sum(hits) / len(hits) if mode == "pass_at_1" else any(hits)


def _last_box(text: str) -> str | None:
    """Returns what the last \\boxed{...} holds, whose braces may nest."""
    _, is_boxed, rest = text.rpartition(_BOXED)
    depth = 1
    for at, character in enumerate(rest if is_boxed else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:at].strip()
    return None


def _is_among(guess: str, right: Sequence[str]) -> bool:
    """Returns whether a guess is one of the answers: as text without spaces, or as a number."""
    return any(_meaning(guess) == _meaning(answer) for answer in right)


def _meaning(text: str) -> Fraction | str:
    """Returns the number that an answer states, or else its text without white space."""
    bare = _DECORATION.sub("", _LATEX_FRACTION.sub(r"\1/\2", text.rpartition("=")[2])).strip()
    if not (found := _NUMBER.fullmatch(bare.lower())):
        return "".join(text.split())
    words = found[2].replace(".", " ").split()
    if any(len(word) < 2 or word in ("pi", "or") for word in words):  # "2 x" is not 2.
        return "".join(text.split())
    return Fraction(found[1]) * _MULTIPLES.get(words[0] if words else "", 1)
