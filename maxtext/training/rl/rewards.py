"""Calls reward functions, whether they were written for TRL or for MaxText."""

import asyncio
import copy
import dataclasses
import functools
import inspect
import json
import math
import numbers
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from maxtext.data.conversations import questions
from maxtext.data.datasets.prompts import Prompt
from maxtext.errors import UserError, shorten
from maxtext.inference.requests import Answer
from maxtext.io import user_code

MAXTEXTS_ARGUMENT = "tmvp_config"


class Completion(NamedTuple):
    """An answer to a prompt, with the text of both. The answer's has no stop token."""

    prompt: Prompt
    prompt_text: Any  # After any chat template. Token ids, if there is no tokenizer.
    answer: Answer
    text: str


class RewardFunction(NamedTuple):
    """A function that scores completions, its name in the metrics, and its factor in their sum."""

    name: str
    function: Callable[..., Any]
    weight: float = 1.0


class Scores(NamedTuple):
    """What the functions said of some completions.

    Attributes:
      by_function: each one's reward for each completion, or None where it does not apply.
      logged: the metrics that they logged.
    """

    by_function: dict[str, list[float | None]]
    logged: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Rewards:
    """The functions of a run.

    Attributes:
      config: what MaxText's functions are given as tmvp_config.
      is_processed: the user's own function has made the columns, so they are passed as they are.
      event_loop: one for all calls, as a semaphore or a client belongs to the first that uses it.
    """

    functions: Sequence[RewardFunction]
    config: Any = None
    is_processed: bool = False
    event_loop: asyncio.Runner = dataclasses.field(default_factory=asyncio.Runner)

    def score(self, completions: Sequence[Completion], step: int, steps: int) -> Scores:
        """Returns each function's rewards, at a step of a run of so many steps.

        Raises:
          UserError: if one raises, returns the wrong count, or gives what is not a finite number.
        """
        logged: dict[str, float] = {}
        shared = {
            MAXTEXTS_ARGUMENT: self.config,
            "trainer_state": types.SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: logged.update({str(name): float(value)}),
            "log_extra": lambda column, values: None,  # TRL's, for a table that we do not keep.
        }
        rewards = {}
        for name, function, _ in self.functions:
            call = functools.partial(self._call, function, shared)
            rewards[name] = _checked_rewards(name, call, completions)
        return Scores(rewards, {name: x for name, x in logged.items() if math.isfinite(x)})

    def totals(self, scores: Scores) -> list[float | None]:
        """Returns each completion's weighted sum; None if no function applies to it."""
        columns = [scores.by_function[own.name] for own in self.functions]
        terms = [
            [own.weight * x for own, x in zip(self.functions, row, strict=True) if x is not None]
            for row in zip(*columns, strict=True)
        ]
        return [sum(own) if own else None for own in terms]

    def _call(
        self,
        function: Callable[..., Any],
        shared: Mapping[str, Any],
        completions: Sequence[Completion],
    ) -> Any:
        """Calls a function with the arguments that it takes. Any sequence is returned as a list."""
        parameters = inspect.signature(function).parameters
        is_maxtexts = MAXTEXTS_ARGUMENT in parameters
        if is_maxtexts and not self.is_processed:
            completions = list(map(_as_a_question, completions))
        arguments = _arguments(completions, as_text=is_maxtexts) | dict(shared)
        if not any(own.kind is own.VAR_KEYWORD for own in parameters.values()):
            arguments = {name: x for name, x in arguments.items() if name in parameters}
        result = function(**arguments)
        if inspect.iscoroutine(result):
            result = self.event_loop.run(result)
        if hasattr(result, "tolist"):  # An array of NumPy's, JAX's or PyTorch's.
            return result.tolist()
        return list(result) if isinstance(result, tuple | types.GeneratorType | map) else result


def _checked_rewards(
    name: str, call: Callable[[Sequence[Completion]], Any], completions: Sequence[Completion]
) -> list[float | None]:
    start = f"the reward function {name}"
    try:
        result = call(completions)
    except user_code.FAILURES as error:
        rows = _rows(_first_to_fail(call, completions))
        raise UserError(f"{start} raised {user_code.describe(error)}, for {rows}") from None
    if not isinstance(result, list) or len(result) != len(completions):
        returned = f"{len(result)} rewards" if isinstance(result, list) else shorten(result)
        raise UserError(
            f"{start} returned {returned} for {len(completions)} completions, of "
            f"{_rows(completions)}; it must return a list with a number for each"
        )
    for completion, value in zip(completions, result, strict=True):
        if not (value is None or _is_finite(value)):
            is_nan = isinstance(value, numbers.Real) and value != value
            raise UserError(
                f"{start} gave {'NaN' if is_nan else shorten(value)} for "
                f"{_rows([completion])}, to the completion {shorten(completion.text)}; return a "
                "finite number, or None where it does not apply"
            )
    return [None if value is None else float(value) for value in result]


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _as_a_question(completion: Completion) -> Completion:
    """Returns it with MaxText's columns: a "question", and any "answer" as a list in JSON."""
    prompt = completion.prompt
    question = prompt.given if isinstance(prompt.given, str) else completion.prompt_text
    columns = {"question": question} | prompt.columns
    if columns.get("answer") is not None:
        columns["answer"] = json.dumps(questions.right_answers(columns["answer"]))
    return completion._replace(prompt=prompt._replace(columns=columns))


def _arguments(completions: Sequence[Completion], as_text: bool) -> dict[str, list[Any]]:
    """Returns a list for each argument. They are copies, which a function may change.

    TRL gives a chat's prompt and completion as messages, and MaxText gives them `as_text`.
    """
    names = dict.fromkeys(name for own in completions for name in own.prompt.columns)
    columns = {name: [own.prompt.columns.get(name) for own in completions] for name in names}
    texts = [
        [{"role": "assistant", "content": own.text}]
        if own.prompt.is_chat and not as_text
        else own.text
        for own in completions
    ]
    ours: dict[str, list[Any]] = {
        "prompts": [own.prompt_text if as_text else own.prompt.given for own in completions],
        "completions": texts,
        "completion_ids": [own.answer.tokens for own in completions],
        "critical_path_tokens": [own.answer.critical_path for own in completions],
    }
    return {name: list(map(copy.deepcopy, values)) for name, values in (columns | ours).items()}


def _first_to_fail(
    call: Callable[[Sequence[Completion]], Any], completions: Sequence[Completion]
) -> Sequence[Completion]:
    """Returns the first prompt's completions on which the function fails alone; else them all."""
    for place in dict.fromkeys(own.prompt.place for own in completions):
        group = [own for own in completions if own.prompt.place == place]
        try:
            call(group)
        except user_code.FAILURES:
            return group
    return completions


def _rows(completions: Sequence[Completion]) -> str:
    places = list(dict.fromkeys(own.prompt.place for own in completions))
    if len(places) == 1:
        return f"the row at {places[0]}"
    more = f" and {len(places) - 4} more" if len(places) > 4 else ""
    return f"the rows at {'; '.join(places[:4])}{more}"
