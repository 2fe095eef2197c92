"""`--help`, `--help=all` and `--help=WORD`."""

import textwrap

from maxtext.cli.commands import COMMANDS, Command, Trainer
from maxtext.cli.help_texts import HELP
from maxtext.configs import help as key_help
from maxtext.configs import loader, maxtext_keys
from maxtext.configs.schema import Config
from maxtext.errors import UserError, shorten

_USAGE = "usage: maxtext {} [CONFIG.yml] [key=value ...]"
_WIDTH = 100


def describe(command: Command | None, topic: str) -> str:
    """Returns the help of a command, or of them all. `topic` is what followed "--help="."""
    if topic == "all":
        return f"{_usage(command)}\n{_listing(command, _keys_of(command))}"
    if topic:
        return _search(command, topic)
    more = (
        "--help=all lists every key. --help=WORD finds those with that word, MaxText's among them."
    )
    if command is None:
        rows = "".join(f"  {row.name:16}{row.summary}\n" for row in COMMANDS.values())
        own = "`maxtext COMMAND --help` gives a command's main keys, and an example."
        return f"{_usage(None)}\n\nCommands:\n{rows}\n{own}\n{more}"
    page, defaults = HELP[command.name], _defaults(command)
    example = "\n".join(f"  {line}" for line in page.example)
    keys = "\n".join(key_help.describe_key(key, defaults) for key in page.main_keys.split())
    about = textwrap.fill(page.about, _WIDTH)
    return f"{_usage(command)}\n\n{about}\n\nExample:\n{example}\n\nMain keys:\n{keys}\n\n{more}"


def _usage(command: Command | None) -> str:
    if command is None:
        return _USAGE.format("COMMAND")
    return _USAGE.format(f"{command.name} [JOB]" if command.names_job else command.name)


def _defaults(command: Command | None) -> Config:
    job = COMMANDS.get(command.job or command.name) if command else None
    return loader.defaults(job.base_file if isinstance(job, Trainer) else "")


def _keys_of(command: Command | None) -> set[str]:
    """Returns the keys that act in a command."""
    if command is None:
        return set(Config.model_fields)
    page = HELP[command.name]
    grouped = (key for group in (*page.groups, *command.keys) for key in group.model_fields)
    return {*page.main_keys.split(), *grouped}


def _listing(command: Command | None, keys: set[str]) -> str:
    return key_help.describe_keys(keys, _defaults(command))


def _search(command: Command | None, word: str) -> str:
    """Returns the keys with a word in their name or meaning, and MaxText's others with it."""
    wanted = word.lower()
    found = {
        key for key in Config.model_fields if wanted in f"{key} {key_help.meaning(key)}".lower()
    }
    own = found & _keys_of(command)
    parts = [_listing(command, own)] if own else []
    if others := sorted(found - own):
        parts.append(_paragraph("For other commands:", others))
    for unused in maxtext_keys.table().unused:
        if keys := [key for key in unused.keys if wanted in key]:
            parts.append(_paragraph(f"Accepted and unused, as {unused.reason}:", keys))
    for refused in maxtext_keys.table().refused:
        if keys := [key for key in refused.names if wanted in f"{key} {refused.lacks.lower()}"]:
            title = f"Refused, as this trainer has no {refused.lacks}; {refused.instead}:"
            parts.append(_paragraph(title, keys))
    if not parts:
        raise UserError(f"no key has the word {shorten(word)}; --help=all lists them")
    return "\n".join(parts).lstrip("\n")


def _paragraph(title: str, keys: list[str]) -> str:
    listed = textwrap.fill(", ".join(keys), _WIDTH, initial_indent="  ", subsequent_indent="  ")
    return f"\n{textwrap.fill(title, _WIDTH)}\n{listed}"
