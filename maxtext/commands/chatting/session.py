"""A chat's loop: the conversation so far, and the commands that start with a slash."""

import dataclasses
import re
import sys
import time
from collections.abc import Callable, Sequence

from maxtext import errors
from maxtext.commands.chatting import conversation_file
from maxtext.commands.chatting.keyboard import Keyboard, say, unquoted
from maxtext.commands.chatting.speaker import Speaker
from maxtext.data.conversations.conversation import Conversation, Message
from maxtext.errors import UserError, shorten
from maxtext.io import streams
from maxtext.reporting import model_text

_HELP = '''\
/help             Show this
/clear            Forget the conversation, but for its system message
/undo             Take back your last message, and its answer
/retry            Draw another answer to your last message
/system [TEXT]    Show or set the system message. /system "" removes it
/show             Show the conversation
/save FILE        Add it to a file, as a row that `maxtext sft` trains on
/load FILE [ROW]  Go on with a saved conversation: by default the file's last
/exit             End the chat, as Ctrl-D does. Ctrl-C stops an answer
"""               Begin and end a message of several lines, or one that starts with a slash'''
# As other chat programs spell them.
_ALIASES = {"?": "help", "reset": "clear", "history": "show", "bye": "exit", "quit": "exit"}
# A path, such as /etc/hosts, is no command.
_COMMAND = re.compile(r"\s*/(?:set +(?=system\b))?([a-z]+|\?)(?:\s+(.*?))?\s*", re.DOTALL)
_SECONDS_OF_A_DOUBLE_PRESS = 2


class Session:
    """One chat, from its first message to its end.

    An entry that fails or is interrupted leaves the conversation as it was.
    """

    def __init__(self, speaker: Speaker, keyboard: Keyboard, system_prompt: str) -> None:
        self._speaker, self._keyboard = speaker, keyboard
        self._conversation = Conversation([]).with_system(system_prompt)
        self._system_prompt = system_prompt
        self._attempts: dict[int, int] = {}  # The answers drawn so far, by the hash of a prompt.
        self._said_notes, self._interrupted_at = set[str](), -float("inf")

    def run(self) -> None:
        """Handles entries until the input ends, or nobody reads the output."""
        is_interactive = self._keyboard.is_interactive
        if is_interactive:
            say("Type a message. /help lists the commands, and Ctrl-D ends the chat")
        while not streams.output_is_closed():
            try:
                self._handle(self._keyboard.read())
            except EOFError:
                if is_interactive:
                    print(file=sys.stderr)
                return
            except UserError as error:
                errors.say(model_text.harmless(str(error)))
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
                say("\nCtrl-D or /exit ends the chat")

    def _handle(self, entry: str) -> None:
        if not (command := _COMMAND.fullmatch(entry)):
            if (content := unquoted(entry)).strip():
                self._answer([*self._conversation.messages, Message("user", content)], False)
            return
        name, argument = _ALIASES.get(command[1], command[1]), command[2] or ""
        plain: dict[str, Callable[[], None]] = {
            "help": lambda: say(_HELP),
            "clear": self._clear,
            "undo": self._undo,
            "retry": lambda: self._answer(self._up_to_last_question(), is_retry=True),
            "show": self._show,
            "exit": self._exit,
        }
        with_argument = {"system": self._system, "save": self._save, "load": self._load}
        if name in with_argument:
            try:
                with_argument[name](argument)
            except OSError as error:
                raise UserError(errors.describe(error)) from None
        elif name not in plain:
            raise UserError(
                f"there is no command {shorten('/' + name)}; /help lists them. To send it as a "
                'message, put """ before and after it'
            )
        elif argument:
            raise UserError(f"/{command[1]} takes nothing after it")
        else:
            plain[name]()

    def _answer(self, messages: Sequence[Message], is_retry: bool) -> None:
        speaker = self._speaker
        prompt = speaker.prompt(dataclasses.replace(self._conversation, messages=list(messages)))
        key = hash(tuple(prompt))
        attempt = self._attempts.get(key, 0) if is_retry else 0
        if attempt and speaker.is_greedy:
            say("Greedy decoding has one answer. decode_sampling_strategy=weighted draws others")
        self._attempts[key] = max(self._attempts.get(key, 0), attempt + 1)
        reply = speaker.answer(prompt, attempt, model_text.write)
        model_text.write("\n")
        if speaker.was_interrupted and not reply.text:
            say("Stopped before the answer began. The conversation is as it was")
        else:
            # Training on a cut answer would teach the model to stop there.
            answer = Message("assistant", reply.text, weight=0 if reply.cut_by else 1)
            self._set([*messages, answer])
            cut = f"The answer was cut {reply.cut_by}. " if reply.cut_by else ""
            say(f"{cut}({reply.summary})")
        self._say_new_notes()
        if speaker.was_interrupted and not self._keyboard.is_interactive:
            self._end_at_a_double_press()

    def _end_at_a_double_press(self) -> None:
        """Ends the chat if Ctrl-C was pressed twice in quick succession.

        With piped input there is no prompt at which to press Ctrl-D, so this is the way out.
        """
        if time.monotonic() - self._interrupted_at < _SECONDS_OF_A_DOUBLE_PRESS:
            raise KeyboardInterrupt
        self._interrupted_at = time.monotonic()
        say("Another Ctrl-C, at once, ends the chat")

    def _say_new_notes(self) -> None:
        for note in sorted((+self._speaker.notes).keys() - self._said_notes):
            say(f"This conversation has {note}")
            self._said_notes.add(note)

    def _clear(self) -> None:
        messages = self._conversation.messages
        self._conversation = Conversation(messages[: self._conversation.has_system])
        say("The conversation is cleared")

    def _undo(self) -> None:
        *kept, last = self._up_to_last_question()
        self._set(kept)
        say(f"Took back {shorten(last.content, 60)}")

    def _up_to_last_question(self) -> list[Message]:
        messages = self._conversation.messages
        if not (turns := [index for index, own in enumerate(messages) if own.role == "user"]):
            raise UserError("the conversation has no message of yours yet")
        return messages[: turns[-1] + 1]

    def _show(self) -> None:
        turns = [f"{own.role}: {own.content}" for own in self._conversation.messages]
        say("\n\n".join(turns) or "The conversation is empty")

    def _exit(self) -> None:
        raise EOFError

    def _system(self, argument: str) -> None:
        messages, count = self._conversation.messages, int(self._conversation.has_system)
        if not argument:
            say(messages[0].content if count else "There is no system message")
            return
        self._system_prompt = "" if argument in ('""', "''") else unquoted(argument)
        self._set(messages[count:])
        self._conversation = self._conversation.with_system(self._system_prompt)
        say(f"The system message is {'set' if self._system_prompt else 'removed'}")

    def _save(self, argument: str) -> None:
        answers = [own for own in self._conversation.messages if own.role == "assistant"]
        if not answers:
            raise UserError("the conversation has no answer to save yet")
        path = _path(argument, "/save chats.jsonl")
        say(f"Saved as row {conversation_file.save(self._conversation, path):,} of {path}")
        if untrained := sum(not answer.is_trained for answer in answers):
            say(
                f'{untrained} of its {len(answers)} answers have "weight": 0, as one that was cut '
                "does, so `maxtext sft` takes them only as context"
            )

    def _load(self, argument: str) -> None:
        numbered = re.fullmatch(r"(.+?)\s+([1-9][0-9]{0,11})", argument)
        path = _path(numbered[1] if numbered else argument, "/load chats.jsonl")
        number = int(numbered[2]) if numbered else None
        loaded = conversation_file.load(path, number, self._speaker.notes)
        self._conversation = loaded.with_system(self._system_prompt)
        is_open = loaded.messages[-1].role == "user"
        more = ". /retry answers the last" if is_open else ". /show has them"
        say(f"Loaded {len(loaded.messages):,} messages{more}")
        self._say_new_notes()

    def _set(self, messages: Sequence[Message]) -> None:
        self._conversation = dataclasses.replace(self._conversation, messages=list(messages))


def _path(argument: str, example: str) -> str:
    """Returns a file's name, without the quotes that a shell would have needed."""
    if quoted := re.fullmatch(r"""(["'])(.*)\1""", argument):
        argument = quoted[2]
    if not argument:
        raise UserError(f"name a file, as in {example}")
    return argument
