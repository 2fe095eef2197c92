"""Turns a conversation into paths of tokens, with loss weight on what the assistant says.

Each assistant turn gets a path of its own, with just the tokens that it would have at inference.
Where a template rewrites earlier turns, those paths fork; otherwise they merge into one chain.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from maxtext.data.conversations import coverage, markers, prefixes, replies
from maxtext.data.conversations.conversation import Conversation, Message
from maxtext.data.conversations.dialects import Dialect
from maxtext.data.conversations.layouts import TextPair
from maxtext.data.text import splicing
from maxtext.data.text.tokenizers import Tokenizer, without_ending
from maxtext.data.trees import TokenPath

_BLANK = "blank answers, which are not trained on"


@dataclasses.dataclass(frozen=True)
class Chat:
    """Tokenises conversations. Its methods raise ValueError for a row that cannot be used.

    With `completion_only`, only the assistant's tokens have weight. A method that takes `notes`
    counts there each way in which the row was changed, or a part of it was left out.
    """

    tokenizer: Tokenizer
    completion_only: bool

    def from_conversation(
        self, conversation: Conversation, notes: collections.Counter
    ) -> Iterator[TokenPath]:
        """Yields a path for each assistant turn that has weight.

        Without `completion_only`, it yields one path of the whole conversation.
        """
        dialect = self._dialect(has_tools=conversation.tools is not None)
        messages = self._cleaned(conversation, notes)
        written = dialect.messages(messages, notes)
        variables = dialect.variables(conversation, notes)
        render = functools.partial(dialect.template.render, variables=variables)
        if not self.completion_only:
            if _has_something_to_learn(conversation.messages, notes):
                text = render(written, False)
                coverage.check_tools(conversation.tools, text, notes)
                coverage.check_messages(messages, text, notes)
                yield self._path(text, [0])
            return
        trained = _trained_turns(messages, notes)
        wanted = [prefixes.Prefix(i + after, not after) for i in trained for after in (0, 1)]
        texts = prefixes.render_all(render, written, wanted)
        system = list(itertools.takewhile(lambda m: m["role"] in ("system", "developer"), written))
        finder = replies.Replies(render, system, "</think>" in dialect.template.source, notes)
        encoder = splicing.PrefixEncoder(self.tokenizer.marked_ids)
        before, checked = "", 0
        for index in trained:
            message, prompt, whole = messages[index], next(texts), next(texts)
            reply = finder.find(message, index + 1, prompt, whole)
            if not checked:
                coverage.check_tools(conversation.tools, prompt, notes)
            news = messages[checked:index]
            margin = sum(len(new.content) for new in news)  # They may start as `before` ended.
            start = max(0, splicing.common_prefix_length(before, prompt) - margin)
            coverage.check_messages(news, prompt[start:], notes)
            coverage.check_messages([message], reply, notes)
            before, checked = whole, index + 1
            # If only its calls were to be written, and are not, it would teach an empty turn.
            if message.answer or coverage.has_calls(message, reply):
                tokens, weights = self._path(prompt + reply, [len(prompt)], encoder)
                yield TokenPath(tokens, weights * np.float32(message.weight))

    def prompt(self, conversation: Conversation, notes: collections.Counter) -> list[int]:
        """Returns the tokens after which the assistant's next turn is generated."""
        return self._rendered(conversation, True, notes)

    def whole(self, conversation: Conversation, notes: collections.Counter) -> list[int]:
        """Returns the tokens of a conversation that has ended."""
        return self._rendered(conversation, False, notes)

    def _rendered(
        self, conversation: Conversation, opens_a_turn: bool, notes: collections.Counter
    ) -> list[int]:
        dialect = self._dialect(has_tools=conversation.tools is not None)
        messages = self._cleaned(conversation, notes)
        variables = dialect.variables(conversation, notes)
        text = dialect.template.render(dialect.messages(messages, notes), opens_a_turn, variables)
        coverage.check_tools(conversation.tools, text, notes)
        coverage.check_messages(messages, text, notes)
        return self.tokenizer.encode_marked([text])[0]

    def from_pair(self, pair: TextPair, notes: collections.Counter) -> Iterator[TokenPath]:
        """Yields the path of a prompt and its completion.

        With a chat template each is a turn. Without one, or if the prompt has already been through
        it, the two texts are joined as they are.
        """
        prompt, completion, conversation = pair.prompt, pair.completion, pair.conversation
        has_template = bool(self.tokenizer.template_sources)
        if has_template and not self._is_rendered(prompt, completion):
            if self._frame and "<" in self._frame.opening and self._frame.opening in prompt:
                notes["prompts that hold the chat template's markers, and go through it again"] += 1
            yield from self.from_conversation(conversation, notes)
            return
        if len(conversation.messages) > 2 or conversation.tools or conversation.variables:
            notes["rows whose system text or tools are left out, as no chat template is used"] += 1
        start = len(prompt) if self.completion_only else 0
        without_end = self._without_end_of_turn if has_template else self.tokenizer.without_eos
        if not (answer := without_end(completion)).strip():
            notes[_BLANK] += 1
        elif has_template:
            yield self._path(prompt + answer + self._markers[0].closings[0], [start])
        else:
            yield self._plain(prompt + answer, start)

    def from_text(self, text: str, notes: collections.Counter) -> list[TokenPath]:
        """Returns the one path of a conversation that is already rendered as text."""
        bos = self.tokenizer.name(self.tokenizer.vocabulary.bos)
        text = re.sub(f"^({re.escape(bos)})+", r"\1", text) if bos else text
        if turns := self.assistant_turns(text):
            notes["last turns that lack their end-of-turn token"] += not turns[-1].is_closed
            spoken = [turn for turn in turns if not turn.is_blank]
            if self.completion_only or not spoken:
                notes[_BLANK] += len(turns) - len(spoken)
                cuts = [cut for turn in spoken for cut in (turn.start, turn.end)]
                return [self._path(text, cuts)]
            return [self._path(text, [0])]
        if not self.completion_only:
            return [self._plain(text, 0)]
        raise ValueError(
            f"no assistant's turn opens with {self._markers[0].openings[0]!r}; mend the row, or "
            "set sft_train_on_completion_only=False to train on all of the text"
        )

    def assistant_turns(self, text: str) -> list[markers.Turn]:
        """Returns where the assistant's turns lie in rendered text."""
        return next(filter(None, (own.turns(text) for own in self._markers)), [])

    @property
    def end_of_turn(self) -> int | None:
        """The id of the special token that closes an assistant turn, or None."""
        closing = self._markers[0].closings[0].strip()
        found = [text for text in self.tokenizer.special if closing.startswith(text)]
        return self.tokenizer.special[max(found, key=len)] if found else None

    @functools.cached_property
    def _dialects(self) -> dict[str, Dialect]:
        return {name: Dialect(template) for name, template in self.tokenizer.templates.items()}

    def _dialect(self, has_tools: bool) -> Dialect:
        """Returns the template that transformers would choose."""
        name = "tool_use" if has_tools and "tool_use" in self._dialects else "default"
        if name in self._dialects:
            return self._dialects[name]
        if names := list(self.tokenizer.template_sources):
            raise ValueError(
                f'none of the chat templates {names} is named "default"; set chat_template_path'
            )
        raise ValueError("the tokenizer has no chat template; set chat_template_path")

    @functools.cached_property
    def _frame(self) -> replies.Frame | None:
        """The default template's frame. None if there is none, or it refuses a lone question."""
        with contextlib.suppress(ValueError):
            return replies.find_frame(self._dialect(has_tools=False).template.render)
        return None

    @functools.cached_property
    def _markers(self) -> list[markers.Markers]:
        """The texts around an assistant's turn: the template's, then ChatML's."""
        if (frame := self._frame) and frame.opening.strip() and frame.closing.strip():
            return [markers.find(self._dialect(has_tools=False), frame), markers.CHAT_ML]
        return [markers.CHAT_ML]

    def _is_rendered(self, prompt: str, completion: str) -> bool:
        """Returns whether a prompt has already been through the template.

        Markers of ordinary words, such as "Answer:", count only if it also starts as they would.
        """
        if not (frame := self._frame) or len(self._markers) == 1:
            return False
        bos, text = self.tokenizer.name(self.tokenizer.vocabulary.bos), prompt + completion
        start = frame.start.removeprefix(bos).strip()
        is_marked = any(x in frame.header and x in text for x in self.tokenizer.special)
        starts_alike = bool(start) and prompt.removeprefix(bos).lstrip().startswith(start)
        return (is_marked or starts_alike) and self._markers[0].opens_between(prompt, completion)

    def _without_end_of_turn(self, text: str) -> str:
        return without_ending(text, self._end_of_turn_text)

    @functools.cached_property
    def _end_of_turn_text(self) -> str:
        return self.tokenizer.name(self.end_of_turn) if self._frame else ""

    def _cleaned(self, conversation: Conversation, notes: collections.Counter) -> list[Message]:
        """Returns the messages without a BOS or an end of turn that the template adds as well.

        A blank answer, and one that is part of the prompt, loses its weight.
        """
        bos = self.tokenizer.name(self.tokenizer.vocabulary.bos)
        adds_bos = bool(self._frame and self._frame.start.startswith(bos))
        cleaned = []
        for index, message in enumerate(conversation.messages):
            content = message.content
            if adds_bos and index == 0:
                content = content.removeprefix(bos)
            if message.role == "assistant":
                content = self._without_end_of_turn(content)
            weight = 0 if index in conversation.prompt else message.weight
            message = dataclasses.replace(message, content=content, weight=weight)
            if message.is_trained and message.is_blank:
                notes[_BLANK] += self.completion_only
                message = dataclasses.replace(message, weight=0)
            elif message.role == "user" and message.is_blank:
                notes["blank messages of the user"] += 1
            cleaned.append(message)
        return cleaned

    def _plain(self, text: str, start: int) -> TokenPath:
        """Returns text as a path between BOS and EOS, with weight from character `start` on."""
        bare = self.tokenizer.without_bos(text)
        start = max(0, start - (len(text) - len(bare)))
        bare = self.tokenizer.without_eos(bare)
        tokens, weights = self._path(bare, [min(start, len(bare))])
        first, last = self.tokenizer.prefix, self.tokenizer.suffix
        weights = np.concatenate([np.zeros_like(first), weights, np.ones_like(last)])
        return TokenPath(np.concatenate([first, tokens, last]), weights.astype(np.float32))

    def _path(
        self, text: str, cuts: Sequence[int], encoder: splicing.PrefixEncoder | None = None
    ) -> TokenPath:
        """Returns text as a path whose weight starts at 0, and flips at each character in `cuts`.

        No token lies across a cut.
        """
        encoder = encoder or splicing.PrefixEncoder(self.tokenizer.marked_ids)
        stretches, before = [], np.zeros(0, np.int32)
        for start, end in itertools.pairwise([0, *cuts, len(text)]):
            ids = encoder.encode(text[:end])
            if splicing.starts_with(ids, before):
                stretches.append(ids[len(before) :].copy())
            else:  # A token would span the cut.
                stretches.append(self.tokenizer.encode_rest(text[start:end]))
            before = ids
        flips = np.arange(len(stretches), dtype=np.float32) % 2
        return TokenPath(np.concatenate(stretches), np.repeat(flips, list(map(len, stretches))))


def _trained_turns(messages: Sequence[Message], notes: collections.Counter) -> list[int]:
    """Returns the indices of the turns to train on, and counts the messages that none can use."""
    if messages[0].is_trained:
        notes["answers that open a conversation, and are only context"] += 1
    answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
    if unanswered := len(messages) - 1 - max(answers, default=-1):
        notes["messages with no answer after them, which are left out"] += unanswered
    return [index for index in answers if index > 0 and messages[index].is_trained]


def _has_something_to_learn(messages: Sequence[Message], notes: collections.Counter) -> bool:
    """Returns whether to train on all of a conversation, and counts what that overrides."""
    answers = [message for message in messages if message.is_trained]
    if answers and all(message.is_blank for message in answers):
        notes[_BLANK] += len(answers)
        return False
    setting = "as sft_train_on_completion_only is off"
    notes[f"blank answers that are trained on, {setting}"] += sum(m.is_blank for m in answers)
    notes[f"weights that are not used, {setting}"] += sum(m.weight != 1 for m in messages)
    return True
