"""Turns a command line into a `Config`, and finds every reason to refuse it.

A real run and `maxtext check` both call `examine`, so they apply the same rules.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence

from maxtext.cli import commands
from maxtext.cli.commands import Command, Trainer
from maxtext.configs import loader, maxtext_keys, post_training_keys, rules, schema, screening
from maxtext.configs.model_names import model_file
from maxtext.configs.schema import Config
from maxtext.configs.values import Settings, is_null
from maxtext.models.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The result of checking a command line, before any data or device is opened.

    Attributes:
      config: The config. A key whose value was refused has its default.
      job: The training job that the command runs or works on.
      obstacles: A message for each reason to refuse the command.
      doubts: More such messages, which may be wrong because the weights or the custom_job file were
        not read. Only `maxtext check` has any.
      unused: The keys that were given and have no effect, each with the reason.
      given: The names of the keys that the user set, even if to their default values.
    """

    config: Config
    job: Trainer
    obstacles: list[str]
    doubts: list[str]
    unused: dict[str, str]
    given: frozenset[str]

    def unused_lines(self) -> list[str]:
        """Returns the log lines that name the unused keys, one line for each reason."""
        return [
            f"Unused, as {reason}: {', '.join(k for k, x in self.unused.items() if x == reason)}"
            for reason in dict.fromkeys(self.unused.values())
        ]


def examine(command: Command, arguments: Sequence[str], reads_stored: bool = True) -> Verdict:
    """Checks a command's arguments: an optional job name, an optional file, and `key=value`s.

    With `reads_stored=False` it reads only the config file, and no weights or checkpoints.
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
    broken = [message for message in broken if not _follows_from_a_refusal(message, screened)]
    doubts = [] if reads_stored else [x for x in broken if _depends_on_weights(x, screened)]
    if config.custom_job and not reads_stored:  # Its file was not run, and may add a family.
        doubts += [x for x in loaded.obstacles if "decoder_block=" in x and "custom_job" in x]
    obstacles = [
        *(message for message in loaded.obstacles if message not in doubts),
        *_keys_of_others(command, named, loaded),
        *(message for message in broken if message not in doubts),
    ]
    unused = _unused(command, job, loaded)
    return Verdict(config, job, obstacles, doubts, unused, frozenset(screened.given))


def _keys_in(message: str) -> set[str]:
    """Returns the keys that a rule's message names. A plain word counts only before an `=`."""
    return set(re.findall(r"(?:\w+\.)?\w+_\w+|\w+(?==)", message))


def _follows_from_a_refusal(message: str, screened: screening.Screened) -> bool:
    """Returns whether a rule's message may be only a side effect of an earlier error.

    A refused key falls back to its default, which may then break a rule that the user did not
    break.
    """
    lost = {key.removeprefix("student_overrides.") for key in screened.rejected}
    if any(key.endswith("model_name") for key in lost):
        lost |= Architecture.model_fields.keys()
    return not screened.is_whole or bool(lost & _keys_in(message))


def _depends_on_weights(message: str, screened: screening.Screened) -> bool:
    """Returns whether a message names a key that the student's or the teacher's weights may set."""
    students, teachers = screened.maps.values()
    unknown = _keys_left_to_weights(screened.given | students)
    if "teacher_overrides" in message:
        unknown |= _keys_left_to_weights(teachers)
    return bool(unknown & _keys_in(message.replace("teacher_overrides.", "")))


def _keys_left_to_weights(given: Settings) -> set[str]:
    """Returns the architecture keys that the named weights will set, as the user has not."""
    names_weights = any(not is_null(given[key].value) for key in given.keys() & schema.WEIGHTS_KEYS)
    if not names_weights or model_file(given):
        return set()
    return Architecture.model_fields.keys() - given.keys()


def _keys_of_others(command: Command, job: Trainer | None, loaded: loader.Loaded) -> Iterator[str]:
    """Yields a message for each key that only another command reads.

    A command that names no job takes the keys of all jobs, so that any run's config can be reused.
    """
    jobs = [job] if job else commands.trainers().values()
    seen = {group for own in (command, *jobs) for group in own.keys}
    if loaded.config.custom_job:  # It may need a reference model.
        seen.add(post_training_keys.Reference)
    for owner in commands.with_config().values():
        for group in owner.keys:
            for key in () if group in seen else loaded.given(group):
                yield f"{key} is for `maxtext {owner.name}`; {owner.advice}"
            seen.add(group)


def _unused(command: Command, job: Trainer, loaded: loader.Loaded) -> dict[str, str]:
    """Returns the keys that were set and have no effect in this command, each with the reason."""
    config = loaded.config
    reasons = {key: maxtext_keys.why_unused(key) or "" for key in loaded.unused}
    idle = rules.idle_keys(config)
    generates = command.generates or (command.names_job and job.generates)
    if not (generates or config.sample_after_training):
        reason = f"`maxtext {command.name}` does not generate"
        reason = maxtext_keys.FOR_INFERENCE if isinstance(command, Trainer) else reason
        is_maxtexts = {"max_prefill_predict_length"}  # The rules already give its reason.
        idle |= dict.fromkeys(
            (x for x in schema.Generating.model_fields if x not in is_maxtexts), reason
        )
    usual = loader.defaults(job.base_file)
    changed = set(loader.changed_names(config, Config)) - set(command.always_reads)
    changed = {key for key in changed if getattr(config, key) != getattr(usual, key)}
    return reasons | {key: reason for key, reason in idle.items() if key in changed}
