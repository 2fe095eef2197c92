"""A user's subclass of `JobDefinition`, which the key custom_job names."""

import dataclasses
import difflib
import inspect
import logging
import typing
from collections.abc import Mapping
from typing import Any

import pydantic

from maxtext.configs import values
from maxtext.configs.schema import Config
from maxtext.errors import UserError, shorten
from maxtext.io import user_code
from maxtext.jobs.custom_checks import CheckedJob
from maxtext.jobs.definition import PUBLIC_PARTS, JobDefinition
from maxtext.models import families
from maxtext.models.family import Family

KEY = "custom_job"
_OF_TRL = {"compute_loss": "objective", "create_optimizer": "optimizer", "callbacks": "hooks"}
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CustomJob:
    """The user's class, and the code that it came from."""

    definition: type[JobDefinition]
    code: user_code.UserCode

    @classmethod
    def load(cls, named: str) -> "CustomJob":
        """Returns the class for FILE or FILE:CLASS. It runs the file."""
        path, _, name = named.rpartition(":")
        path, name = (path, name) if path and name.isidentifier() else (named, "")
        code = user_code.load(KEY, path)
        custom = cls(_find_class(code, name), code)
        custom._check_names()
        custom._check_families()
        return custom

    @property
    def parts(self) -> list[str]:
        """Those of the public parts that the class replaces."""
        return [name for name in PUBLIC_PARTS if name in self._members]

    def laid_over(self, packaged: type[JobDefinition], options: Mapping[str, Any]) -> JobDefinition:
        """Returns a job with the user's parts, and the packaged job's for all the others.

        Its class inherits from both, so `super()` in the user's methods reaches the packaged job.
        `CheckedJob` comes before them, and checks what they return.
        """
        name = self.definition.__name__
        attributes = {"_code": self.code, "_own_parts": self.parts, **self._typed(options)}
        combined = type(name, (CheckedJob, self.definition, packaged), attributes)
        try:
            inspect.signature(combined).bind()
        except TypeError:
            raise UserError(
                f"{KEY}: {name} is made without arguments. Give its settings as annotated class "
                "attributes, which custom_options can set"
            ) from None
        return combined()

    def log_use(self, config: Config, trains: bool) -> None:
        """Says which parts of the class act. A command that does not train needs only a family."""
        name, own = self.definition.__name__, self.definition.families
        used = [part for part in self.parts if trains or part == "families"]
        if used:
            log.info(f"{name} supplies: {', '.join(used)}")
        if unused := [part for part in self.parts if part not in used]:
            log.warning(f"Unused, as this command does not train: {', '.join(unused)} of {name}")
        chosen = {config.decoder_block, config.teacher_overrides.get("decoder_block")}
        if own and not chosen & own.keys():
            log.warning(
                f"The model is a {config.decoder_block}. For a family of {name}, set "
                f"decoder_block={next(iter(own))}"
            )

    @property
    def _members(self) -> dict[str, Any]:
        """What the class and the user's other base classes define."""
        own = [x for x in self.definition.__mro__ if x not in JobDefinition.__mro__]
        members = {name: x for base in reversed(own) for name, x in vars(base).items()}
        return {name: x for name, x in members.items() if not name.startswith("_")}

    @property
    def _option_types(self) -> dict[str, Any]:
        """The type of each attribute that custom_options may set."""
        try:
            hints = typing.get_type_hints(self.definition)
        except NameError as error:
            raise UserError(
                f"{KEY}: the type of an attribute of {self.definition.__name__} cannot be found "
                f"({error}); import it when the program runs, or remove the annotation"
            ) from None
        return {key: x for key, x in hints.items() if key not in PUBLIC_PARTS and key[0] != "_"}

    def _check_names(self) -> None:
        """Refuses a member that would silently do nothing, or would replace a private method."""
        name, unused = self.definition.__name__, set(PUBLIC_PARTS) - set(self.parts)
        for member in {*self._members, *self._option_types} - set(PUBLIC_PARTS):
            if hasattr(JobDefinition, member):
                raise UserError(
                    f"{KEY}: {name}.{member} would replace a private method of JobDefinition; "
                    f"rename it. A job may override {', '.join(PUBLIC_PARTS)}"
                )
            if meant := difflib.get_close_matches(_OF_TRL.get(member, member), unused, 1, 0.85):
                raise UserError(
                    f"{KEY}: nothing reads {name}.{member}; name it {meant[0]}, or _{member} if it "
                    "is only a helper"
                )
        if not self.parts:
            raise UserError(f"{KEY}: {name} overrides none of {', '.join(PUBLIC_PARTS)}")

    def _check_families(self) -> None:
        own, place = self.definition.families, f"{KEY}: {self.definition.__name__}.families"
        if not (isinstance(own, Mapping) and all(isinstance(x, Family) for x in own.values())):
            raise UserError(f"{place} must be a dict from names to results of derive_family")
        if taken := own.keys() & set(families.packaged()):
            raise UserError(f"{place} has {min(taken)}, as a packaged family is named; rename it")

    def _typed(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values of custom_options, each as the type of the attribute that it sets."""
        name, types = self.definition.__name__, self._option_types
        if unknown := options.keys() - types.keys():
            raise UserError(
                f"custom_options.{min(unknown)}: {name} has no such annotated attribute, only "
                f"{', '.join(types) or 'other members'}"
            )
        if missing := [key for key in types if key not in options and key not in self._members]:
            raise UserError(f"{name}.{missing[0]} has no default; set custom_options.{missing[0]}")
        return {key: _as_type(key, value, types[key]) for key, value in options.items()}


def _as_type(name: str, value: Any, annotation: Any) -> Any:
    key, given = f"custom_options.{name}", value
    if annotation is not str and isinstance(value, str):
        value = None if values.is_null(value) else values.parse_argument(value, key)
    try:
        return pydantic.TypeAdapter(annotation).validate_python(value)
    except pydantic.ValidationError as errors:
        cause = errors.errors()[0]["msg"].replace("Input should", "it must")
        raise UserError(f"{key}={shorten(given)} is not accepted: {cause}") from None
    except pydantic.PydanticUserError:
        raise UserError(f"{key} cannot be set, as its type is no number, text or list") from None


def _find_class(code: user_code.UserCode, name: str) -> type[JobDefinition]:
    """Returns the class of that name, or without a name the only one that the code defines."""
    jobs = {
        key: value
        for key, value in code.names.items()
        if isinstance(value, type) and issubclass(value, JobDefinition)
        if key == name or (not name and key in code.own_names)
    }
    if len(jobs) == 1:
        return jobs.popitem()[1]
    if jobs:
        raise UserError(
            f"{KEY}: {code.path} defines {', '.join(jobs)}; choose one, as in "
            f"{KEY}={code.path}:{next(iter(jobs))}"
        )
    called = f" named {name}" if name else ""
    raise UserError(f"{KEY}: {code.path} defines no subclass of maxtext.JobDefinition{called}")
