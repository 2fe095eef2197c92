"""`maxtext chat` on a real pseudo-terminal."""

import os
import re
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import helpers
from tests.chat import speller

HISTORY = Path(__file__).parents[1] / "fixtures" / "chat_history_v1.jsonl"
UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"
# Makes the terminal that of a new session, so that it turns Ctrl-C into a signal.
LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.argv[1:])"


class Terminal:
    def __init__(self, *arguments, **variables):
        self._handle, theirs = os.openpty()
        command = [sys.executable, "-c", LOGIN, sys.executable, "-m", "maxtext", *arguments]
        environment = helpers.environment(TERM="xterm", NO_COLOR=1, INPUTRC=os.devnull, **variables)
        self.process, self._unread = subprocess.Popen(command, stdin=theirs, env=environment), b""
        os.close(theirs)

    def type(self, keys, until=">>> $"):
        """Returns what is shown up to a pattern."""
        os.write(self._handle, keys.encode())
        while not (found := re.search(until.encode(), self._unread, re.DOTALL)):
            assert select.select([self._handle], [], [], 200)[0], self._unread
            self._unread += os.read(self._handle, 2**16)
        shown, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        return shown.decode(errors="ignore")

    def answers(self, keys):
        """Returns whether anything is shown soon after these keys."""
        os.write(self._handle, keys.encode())
        return bool(select.select([self._handle], [], [], 10)[0])

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._handle)


def test_editing_history_ctrl_c_and_a_model_that_writes_escapes(tmp_path):
    readline = pytest.importorskip("readline")
    model = speller.make(tmp_path / "model", b"abcdefghijklm" + bytes(range(14, 32)))
    endless = "max_new_tokens=30000", "max_target_length=65536", "stop_tokens=[]", *speller.DRAWS
    history = shutil.copyfile(HISTORY, tmp_path / "history")
    terminal = Terminal(
        "chat", *model, *endless, MAXTEXT_CHAT_HISTORY=history, JAX_NUM_CPU_DEVICES=1
    )

    def ask(keys):
        shown = terminal.type(keys, until="(\ufffd[a-m]*){9}") + terminal.type(CTRL_C)
        assert "The answer was cut by Ctrl-C" in shown
        return re.search(r"[a-m\ufffd]*\ufffd.*cut by", shown, re.DOTALL)[0]

    try:
        terminal.type("")
        answer = ask(f"{UP}{LEFT}{LEFT}{LEFT}{LEFT}{LEFT}new \r")  # The last sitting's, edited.
        assert not re.search(r"[\x00-\x09\x0b\x0c\x0e-\x1f]", answer)
        terminal.type("never sent", until="never sent")
        while not terminal.answers(CTRL_C):  # Python misses one that comes as it echoes a key.
            pass
        terminal.type("", until="Ctrl-D or /exit ends the chat.*>>> $")
        if "libedit" in readline.__doc__:
            ask('"""two\rlines"""\r')
        else:
            ask("\x1b[200~two\rlines\x1b[201~\r")  # As a terminal marks what is pasted.
        terminal.type(f" /save {tmp_path}/c.jsonl\r", until="Saved.*>>> $")
        terminal.type(CTRL_D, until="\n")
        assert terminal.process.wait(200) == 0
    finally:
        terminal.close()
    (row,) = speller.read(tmp_path / "c.jsonl")
    assert [own["content"] for own in row["messages"][::2]] == ["the new entry", "two\nlines"]
    assert re.search("[\x0e-\x1f]", row["messages"][1]["content"])
    assert speller.read(history)[:-1] == [*speller.read(HISTORY), "the new entry"]
