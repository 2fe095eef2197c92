"""Decides whether a command line is taken. A run and `maxtext check` both ask here."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterator, Sequence

from maxtext.cli import commands
from maxtext.cli.commands import Command, Trainer
from maxtext.configs import loader, maxtext_keys, rules, schema, screening
from maxtext.configs.model_names import model_file
from maxtext.configs.schema import Config
from maxtext.configs.values import Settings, is_null
from maxtext.models.architecture import Architecture

_WEIGHTS = "load_parameters_path", "load_full_state_path"


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the keys of a command line say, before any data or device is opened.

    Attributes:
      config: without the keys that were refused.
      job: the one that the command runs, or is about.
      obstacles: every reason to refuse the command.
      doubts: the further reasons that hold unless weights that were not read bring other keys.
      unused: the keys that were given and cannot act, each with the reason.
    """

    config: Config
    job: Trainer
    obstacles: list[str]
    doubts: list[str]
    unused: dict[str, str]

    def unused_lines(self) -> list[str]:
        """Returns a line for each reason, with its keys."""
        return [
            f"Unused, as {reason}: {', '.join(k for k, x in self.unused.items() if x == reason)}"
            for reason in dict.fromkeys(self.unused.values())
        ]


def examine(command: Command, arguments: Sequence[str], reads_stored: bool = True) -> Verdict:
    """Returns the verdict on an optional job, an optional file, and `key=value`s.

    Without `reads_stored`, no file is read but the config.
    """
    trainers = commands.trainers()
    named = command if isinstance(command, Trainer) else trainers.get(command.job)
    if command.names_job and arguments and arguments[0] in trainers:
        named, arguments = trainers[arguments[0]], arguments[1:]
    beneath = named.base_file if named else ""
    if named and not arguments:
        arguments = named.default_arguments
    screened = screening.screen(arguments, os.environ, beneath)
    reads_stored = reads_stored and not screened.obstacles
    loaded = loader.resolve(screened, os.environ, beneath, command is named, reads_stored)
    config = loaded.config
    meant = [trainer for trainer in trainers.values() if trainer.is_meant_by(config)][-1]
    job = meant if named is None or command.names_job else named

    broken = rules.obstacles(config, command.stage, (named or job).name)
    # A key that was set aside has its default, which the user did not ask for.
    broken = [x for x in broken if screened.is_whole and not _names_any(x, screened.rejected)]
    if any(key.endswith("model_name") for key in screened.rejected):
        broken = [x for x in broken if not _names_any(x, Architecture.model_fields)]
    unknown = set() if reads_stored else _keys_left_to_weights(screened)
    doubts = [message for message in broken if _names_any(message, unknown)]
    obstacles = [
        *loaded.obstacles,
        *_keys_of_others(command, named, loaded),
        *(message for message in broken if message not in doubts),
    ]
    return Verdict(config, job, obstacles, doubts, _unused(command, loaded))


def _names_any(message: str, keys: Collection[str]) -> bool:
    return any(word in keys for word in re.findall(r"\w+(?:\.\w+)*", message))


def _keys_left_to_weights(screened: screening.Screened) -> set[str]:
    """Returns the architecture's keys that are not given, where weights could bring them."""
    students, teachers = screened.maps.values()
    students, architecture = screened.given | students, Architecture.model_fields.keys()
    unknown = set()
    if _names_weights(students) and not model_file(students):
        unknown |= architecture - students.keys()
    if _names_weights(teachers) and not model_file(teachers):
        unknown |= {"teacher_overrides", *(f"teacher_overrides.{key}" for key in architecture)}
    return unknown


def _names_weights(settings: Settings) -> bool:
    return any(key in settings and not is_null(settings[key].value) for key in _WEIGHTS)


def _keys_of_others(command: Command, job: Trainer | None, loaded: loader.Loaded) -> Iterator[str]:
    """Yields a message for each key that only another command reads.

    A command that names no job takes the keys of all jobs, so that any run's config can be reused.
    """
    jobs = [job] if job else commands.trainers().values()
    seen = {group for own in (command, *jobs) for group in own.keys}
    for owner in commands.with_config().values():
        for group in owner.keys:
            for key in () if group in seen else loaded.given(group):
                yield f"{key} is for `maxtext {owner.name}`; {owner.advice}"
            seen.add(group)


def _unused(command: Command, loaded: loader.Loaded) -> dict[str, str]:
    config = loaded.config
    reasons = {key: maxtext_keys.why_unused(key) or "" for key in loaded.unused}
    idle = rules.idle_keys(config)
    if isinstance(command, Trainer) and not config.sample_after_training:
        idle |= dict.fromkeys(schema.Generating.model_fields, maxtext_keys.FOR_INFERENCE)
    changed = {pair.partition("=")[0] for pair in loader.changed_keys(config)}
    return reasons | {key: reason for key, reason in idle.items() if key in changed}
