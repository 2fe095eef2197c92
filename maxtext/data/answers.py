"""Batches of answers that are scored one by one: those of preference pairs, and of RL's groups.

A step's groups are dealt to its rows, and each row's are merged into one forest. So a prompt is
computed once, and so is whatever else its answers or its neighbours start with. The batch says at
which slots each answer's tokens lie, so a token that two answers share counts in both.

A step has a fixed number of groups, and not of tokens. Its rows are only as long as the fullest
needs, rounded up to one of a few lengths, as each length is compiled.
"""

import dataclasses
import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxtext.data import trees
from maxtext.data.batch import LENGTHS, SLOTS, Batch
from maxtext.data.trees import TokenPath

# In `Batch.extras`: bool [rows, answers], false for padding. An answer may have no tokens.
IS_ANSWER = "is_answer"


class Scored(NamedTuple):
    """An answer.

    Attributes:
      paths: from the start of the prompt. The answer's tokens are those with weight, path by path.
        There are several only if some tokens were drawn without seeing others, as threads are.
      values: for the loss, by name: a number, or one for each of the answer's tokens.
    """

    paths: Sequence[TokenPath]
    values: Mapping[str, Any] = {}


Group = Sequence[Scored]  # Answers that must share a row. They lie in it in their order.


def after(prompt: np.ndarray, answer: np.ndarray) -> TokenPath:
    """Returns the path of a prompt and its answer, with weight on the answer."""
    weights = np.repeat(np.array([0, 1], np.float32), [len(prompt), len(answer)])
    return TokenPath(np.concatenate([prompt, answer], dtype=np.int32, casting="unsafe"), weights)


class Packed(NamedTuple):
    """A batch on the host, and for each group the row and the index of its first answer."""

    batch: Batch
    places: list[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class AnswerLayout:
    """The shapes of such batches.

    Attributes:
      rows: of a batch.
      groups_in_a_row: at most.
      answers_in_a_group: at most.
      answer_tokens: at most, of one answer.
      group_tokens: at most, of one group's tree.
      multiple: every length of a row is a multiple of this.
      lengths_in_an_octave: how many lengths there are from one to its double. With 0 every row has
        the greatest.
      numbers: the names of the values that an answer has one of.
      per_token: the names of those that it has for each token.
    """

    rows: int
    groups_in_a_row: int
    answers_in_a_group: int
    answer_tokens: int
    group_tokens: int
    multiple: int
    lengths_in_an_octave: int
    numbers: Sequence[str] = ()
    per_token: Sequence[str] = ()

    @property
    def longest(self) -> int:
        """The greatest length of a row."""
        tokens = self.groups_in_a_row * self.group_tokens
        return tokens + -tokens % self.multiple

    def length_for(self, tokens: int) -> int:
        """Returns the length of the rows, if the fullest has so many tokens."""
        if not self.lengths_in_an_octave:
            return self.longest
        octave = 1 << (max(1, tokens // self.multiple).bit_length() - 1)
        stride = self.multiple * max(1, octave // self.lengths_in_an_octave)
        return min(self.longest, max(stride, tokens + -tokens % stride))

    def pack(self, groups: Sequence[Group], length: int | None = None) -> Packed:
        """Returns a step's groups as a batch, by default of the least length that holds them."""
        members, places = self._deal(groups), [(0, 0)] * len(groups)
        shape = self.rows, self.groups_in_a_row * self.answers_in_a_group, self.answer_tokens
        extras: dict[str, np.ndarray] = {
            SLOTS: np.zeros(shape, np.int32),
            LENGTHS: np.zeros(shape[:2], np.int32),
            IS_ANSWER: np.zeros(shape[:2], bool),
            **{name: np.zeros(shape[:2], np.float32) for name in self.numbers},
            **{name: np.zeros(shape, np.float32) for name in self.per_token},
        }
        forests = []
        for row, numbers in enumerate(members):
            forests.append(merged([answer for number in numbers for answer in groups[number]]))
            for index, number in enumerate(numbers):
                places[number] = row, index * self.answers_in_a_group
                for at, answer in enumerate(groups[number], places[number][1]):
                    self._enter(
                        answer, forests[-1], {k: x[row, at, ...] for k, x in extras.items()}
                    )
        length = length or self.length_for(max(len(own.tokens) for own in forests))
        rows = [[own] if len(own.tokens) else [] for own in forests]
        return Packed(trees.pack_forests(rows, length).replace(extras=extras), places)

    def _deal(self, groups: Sequence[Group]) -> list[list[int]]:
        """Returns the numbers of each row's groups. The largest goes first, to the emptiest row."""
        if self.rows == 1 or self.groups_in_a_row == 1:
            return [list(range(len(groups)))[row :: self.rows] for row in range(self.rows)]
        sizes = [len(merged(group).tokens) for group in groups]
        members: list[list[int]] = [[] for _ in range(self.rows)]
        with_room = [(0, row) for row in range(self.rows)]
        for number in sorted(range(len(groups)), key=lambda number: -sizes[number]):
            tokens, row = heapq.heappop(with_room)
            members[row].append(number)
            if len(members[row]) < self.groups_in_a_row:
                heapq.heappush(with_room, (tokens + sizes[number], row))
        return members

    def _enter(self, answer: Scored, forest: trees.Forest, own: dict[str, np.ndarray]) -> None:
        """Fills in an answer's own part of each array of the extras."""
        found = [trees.locate(forest, path.tokens)[path.weights != 0] for path in answer.paths]
        slots = np.concatenate([np.zeros(0, np.int32), *found])
        own[SLOTS][: len(slots)], own[LENGTHS][()], own[IS_ANSWER][()] = slots, len(slots), True
        for name in self.numbers:
            own[name][()] = answer.values[name]
        for name in self.per_token:
            own[name][: len(slots)] = answer.values[name]


def merged(answers: Sequence[Scored]) -> trees.Forest:
    """Returns the forest of the answers, with their prompts."""
    return trees.merge(path for answer in answers for path in answer.paths)
