"""`maxtext chat`: a conversation with a model, on a terminal or through a pipe."""

import collections
import logging

from maxtext.commands.chatting import keyboard, speaker
from maxtext.commands.chatting.session import Session
from maxtext.configs import loader
from maxtext.configs.schema import Config
from maxtext.data.conversations.chat import Chat
from maxtext.data.conversations.conversation import Conversation, Message
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError
from maxtext.jobs.builders import devices
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup
from maxtext.runtime import cluster

_REFUSED = {
    "prompt": "type it, or pipe it in, as in `echo Hello | maxtext chat ...`",
    "num_return_sequences": "/retry draws another answer",
}
_UNUSED = "max_num_seqs", "sample_after_training"
log = logging.getLogger(__name__)


def chat(invocation: Invocation) -> None:
    """Answers each message on standard input, until that ends."""
    invocation.config.require("chat", "load_parameters_path")
    _check_keys(invocation.config)
    setup = Setup.for_weights(invocation.config)
    tokenizer = _tokenizer_with_template(setup)
    with devices.on_mesh(setup.config) as mesh:
        model = speaker.load(setup, tokenizer, mesh, invocation.given)
        Session(model, keyboard.open_keyboard(), setup.config.system_prompt).run()


def _check_keys(c: Config) -> None:
    changed = loader.changed_names(c, Config)
    for key, instead in _REFUSED.items():
        if key in changed:
            raise UserError(f"{key} is for `maxtext generate`; remove it. In a chat, {instead}")
    if unused := [key for key in _UNUSED if key in changed]:
        log.info(f"Unused, as a chat writes one answer at a time: {', '.join(unused)}")
    if not c.skip_jax_distributed_system and (count := cluster.place().count) > 1:
        raise UserError(
            f"a chat runs in one process, and this job has {count}. Start it alone, where it uses "
            "all of the machine's devices, or use `maxtext generate`"
        )


def _tokenizer_with_template(setup: Setup) -> Tokenizer:
    if (tokenizer := setup.tokenizer_for_text()) is None:
        raise UserError("a chat needs a tokenizer: set tokenizer_type and tokenizer_path")
    if tokenizer.template is None:
        raise UserError(
            f"{setup.weights.name} has no default chat template, as is usual for a base model. Use "
            "its instruction-tuned version, or set chat_template_path. `maxtext generate prompt=` "
            "continues plain text"
        )
    system = setup.config.system_prompt
    try:  # Some templates refuse a system message, and then no turn could be answered.
        first_turn = Conversation([Message("user", "Hello")]).with_system(system)
        Chat(tokenizer, completion_only=False).prompt(first_turn, collections.Counter())
    except ValueError as error:
        fix = "remove system_prompt, or " if system else ""
        raise UserError(f"{error}; {fix}set chat_template_path") from None
    return tokenizer
