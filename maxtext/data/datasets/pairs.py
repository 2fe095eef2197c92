"""Preference pairs: from a file's records to a prompt and two answers in the token cache."""

import collections
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from maxtext.data import answers, trees
from maxtext.data.cache import index
from maxtext.data.conversations import preferences
from maxtext.data.datasets.items import ItemRecipe, Stored
from maxtext.data.datasets.record import Record

FORMAT_VERSION = 1
_NO_ANSWER = "pairs that lack an answer, which are skipped"


class Pair(NamedTuple):
    """The token ids of a prompt, and of its better and its worse answer.

    Attributes:
      reference: the reference model's log-probabilities of the two answers, if they are cached.
    """

    prompt: np.ndarray
    chosen: np.ndarray
    rejected: np.ndarray
    reference: np.ndarray | None = None

    @property
    def paths(self) -> list[trees.TokenPath]:
        """The prompt with each answer, the chosen one first."""
        return [answers.after(self.prompt, own) for own in (self.chosen, self.rejected)]

    @property
    def tree(self) -> trees.Forest:
        """The two paths, merged."""
        return trees.merge(self.paths)


def to_document(pair: Pair) -> np.ndarray:
    """Returns a pair as the token cache stores it: two lengths, and then the three lists."""
    return np.concatenate([[len(pair.prompt), len(pair.chosen)], *pair[:3]], dtype=np.int32)


def from_document(document: np.ndarray) -> Pair:
    """Returns the pair that `to_document` stored."""
    return Pair(*np.split(document[2:], np.cumsum(document[:2])))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairRecipe(ItemRecipe):
    """A recipe for a token cache of pairs.

    Attributes:
      length: the most tokens of a prompt and one answer.
      prompt_length: the most tokens of a prompt.
      truncate: a pair that is too long is cut, and not skipped.
    """

    length: int
    prompt_length: int
    truncate: bool

    @property
    def content(self) -> str:
        return f"{super().content.replace('documents', 'pairs')} up to {self.length}"

    def inputs(self) -> list[Any]:
        sizes = self.length, self.prompt_length, self.truncate
        return [*super().inputs(), "pairs", FORMAT_VERSION, sizes]

    def is_text(self, item: Record) -> bool:
        try:
            read = self._read(item, collections.Counter())
        except (ValueError, RecursionError):  # `store` says what is wrong with it.
            return False
        return not isinstance(read, preferences.Ids)

    def store(self, record: Record, noted: collections.Counter) -> Stored | None:
        read = self._read(record, noted)
        if read is None:
            noted[_NO_ANSWER] += 1
            return None
        whole = self._tokenised(read, noted)
        pair = self._cut(whole, noted)
        return pair and Stored(to_document(pair), index.content_hash(to_document(whole)))

    def _read(self, record: Record, noted: collections.Counter) -> preferences.Preference | None:
        with_prompt = self.columns if len(self.columns) == 3 else ["prompt", *self.columns]
        return preferences.read(record.row(with_prompt, noted), self.columns, noted)

    def _tokenised(self, read: preferences.Preference, noted: collections.Counter) -> Pair:
        if isinstance(read, preferences.Ids):
            names = "prompt", *self.columns[-2:]
            prompt, *both = map(self.checked_ids, names, read)
            if read.prompt is not None:
                return Pair(prompt, *both)
            # Each answer keeps a token, even if it is the start of the other.
            size = max(0, min(trees.shared_length(*both), min(map(len, both)) - 1))
        else:
            tokenise = self._of_texts if isinstance(read, preferences.Texts) else self._of_chats
            prompt, *both = tokenise(read, noted)  # type: ignore[arg-type]
            # A token may span the prompt's end, so the answers begin where the three lists part.
            size = min(trees.shared_length(prompt, own) for own in both)
        return Pair(both[0][:size], both[0][size:], both[1][size:])

    def _of_texts(self, texts: preferences.Texts, noted: collections.Counter) -> list[np.ndarray]:
        """Returns the ids of the prompt, and of the prompt with each answer."""
        tokenizer = self.chat.tokenizer
        prompt = tokenizer.without_bos(texts.prompt)
        own = [tokenizer.without_eos(tokenizer.without_bos(answer)) for answer in texts[1:]]
        alone, *both = tokenizer.marked_ids([prompt, *(prompt + answer for answer in own)])
        start, end = tokenizer.prefix, tokenizer.suffix
        return [np.concatenate([start, alone]), *(np.concatenate([start, x, end]) for x in both)]

    def _of_chats(self, chats: preferences.Chats, noted: collections.Counter) -> list[np.ndarray]:
        """Returns the ids of the prompt, and of the prompt with each answer."""
        lists = [self.chat.prompt(chats.prompt, collections.Counter())]
        of_each = [collections.Counter[str]() for _ in chats[1:]]
        lists += map(self.chat.whole, chats[1:], of_each)
        noted.update(of_each[0] | of_each[1])  # What is noted of the prompt counts once.
        return [np.array(ids, np.int32) for ids in lists]

    def _cut(self, whole: Pair, noted: collections.Counter) -> Pair | None:
        """Returns the pair with the end of its prompt and the start of each answer, if usable."""
        prompt, bos = whole.prompt, self.tokenizer and self.tokenizer.vocabulary.bos
        if (excess := len(prompt) - self.prompt_length) > 0:
            kept = int(prompt[0] == bos and self.prompt_length > 1)  # Some models need their BOS.
            prompt = np.delete(prompt, slice(kept, kept + excess))
        room = max(0, self.length - len(prompt))
        pair = Pair(prompt, whole.chosen[:room], whole.rejected[:room])
        lost = [len(old) - len(new) for old, new in zip(whole[:3], pair[:3], strict=True)]
        row = f"max_target_length={self.length}"
        limit = f"dpo.max_prompt_length={self.prompt_length}"
        reasons = {
            "pairs whose answers are identical, which are skipped": np.array_equal(
                whole.chosen, whole.rejected
            ),
            _NO_ANSWER: not all(map(len, whole[1:3])),
            "pairs with no token before their answers, which are skipped": not len(prompt),
            f"pairs over {row} or {limit}, which are skipped": any(lost) and not self.truncate,
            f"pairs that lose their answers at {row}, which are skipped": not room,
            f"pairs whose answers are identical up to {row}, which are skipped": np.array_equal(
                pair.chosen, pair.rejected
            ),
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), ""):
            noted[reason] += 1
            return None
        noted[f"prompts that lose their start at {limit}"] += bool(lost[0])
        noted[f"answers that lose their end at {row}"] += sum(map(bool, lost[1:]))
        return pair
