"""From a command line to a `Config`.

Weakest first: base.yml, the job's packaged file, what a checkpoint of ours records, the model file,
a Hugging Face model's own settings, the user's file after its `base_config` chain, then arguments
and M_<KEY> variables.
"""

import dataclasses
import functools
import os
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from maxtext import storage
from maxtext.checkpoints import record
from maxtext.checkpoints.huggingface import folder as huggingface
from maxtext.checkpoints.huggingface import settings as huggingface_settings
from maxtext.configs import foreign, schema, values
from maxtext.configs.schema import Config
from maxtext.configs.values import Setting, Settings
from maxtext.errors import UserError, shorten

PACKAGED = Path(__file__).parent
MAX_CHAIN = 32
DISTILLATION = "post_train/distillation.yml"
_MAPS = "student_overrides", "teacher_overrides"
# MaxText's defaults, which mean nothing to any job but distillation.
_IDLE_OVERRIDES = {f"{name}.model_name": "llama3.1-8b" for name in _MAPS}
_MAXTEXT_FOLDER = re.compile(r"^(\./)?(src/)?(maxtext|MaxText)/configs/")


@dataclasses.dataclass(frozen=True)
class Loaded:
    config: Config
    unused: list[str]  # Keys that were given, and concern only MaxText's inference server.
    has_overrides: bool  # Of a student or a teacher.


def load(
    arguments: Sequence[str], environment: Mapping[str, str] = os.environ, beneath: str = ""
) -> Loaded:
    """`arguments` are an optional file, then `key=value`s. `beneath` is the job's own file."""
    has_file = bool(arguments) and not re.match(r"[\w.-]+=", arguments[0])
    given = _read_chain(_locate(arguments[0], ".")) if has_file else {}
    given |= _read_overrides(arguments[has_file:], environment)
    overrides = {key: s.value for key, s in given.items() if key.startswith(_MAPS)}
    if beneath != DISTILLATION and overrides.items() <= _IDLE_OVERRIDES.items():
        given = {key: setting for key, setting in given.items() if key not in overrides}
    student, teacher = (_take_map(name, given) for name in _MAPS)
    if token := teacher.pop("hf_access_token", None):  # One serves the whole job.
        given.setdefault("hf_access_token", token)
    for key, setting in (others := [*given.items(), *student.items(), *teacher.items()]):
        if key not in Config.model_fields:
            foreign.require_harmless(key, setting)
    unused = list(dict.fromkeys(key for key, _ in others if foreign.is_unused(key)))
    below = _base() | (_read_file(str(PACKAGED / beneath)) if beneath else {})
    own = given | student
    if beneath != DISTILLATION and "load_parameters_path" in given:  # As when exporting the result.
        own["load_parameters_path"] = given["load_parameters_path"]
    theirs = _teacher(below, given, teacher) if teacher else None
    below |= _as_settings(_language(theirs, own), own, "the teacher")
    config = _validate(below | _model_keys(own) | own)
    config = _with_teacher(config, theirs, teacher) if theirs else config
    return Loaded(config, unused, bool(student or teacher))


def _take_map(name: str, given: Settings) -> Settings:
    """Removes each `name.key` from what was given, and returns the keys."""
    if name in given and values.typed((whole := given.pop(name)).value):
        raise whole.fault(f"{name} must be a map of keys to values")
    taken = {key: given.pop(key) for key in list(given) if key.startswith(f"{name}.")}
    return {k.partition(".")[2]: Setting(s.value, s.origin or name) for k, s in taken.items()}


def _language(teacher: Config | None, given: Settings) -> dict[str, Any]:
    """A student speaks its teacher's, unless it is told otherwise."""
    if teacher:
        return {
            key: getattr(teacher, key) for key in ("vocab_size", *schema.Tokenizer.model_fields)
        }
    if values.is_null(folder := given.get("offline_data_dir", Setting("")).value):
        return {}
    from maxtext.data.teacher_logits import read_manifest  # Loads JAX.

    found = read_manifest(storage.absolute(str(folder)))
    return found.tokenizer_keys | {"vocab_size": found.vocab_size} if found else {}


def _teacher(below: Settings, shared: Settings, own: Settings) -> Config:
    """It takes the shared keys too, but for the student's weights and what its own record."""
    students = ["load_parameters_path", "load_full_state_path", *schema.Lora.model_fields]
    brought = _weights_keys({k: v for k, v in shared.items() if k == "hf_access_token"} | own, {})
    if brought:
        has_tokenizer = "tokenizer_type" in brought
        students += ["model_name", *(schema.RECORDED_KEYS if has_tokenizer else schema.MODEL_KEYS)]
    given = {key: setting for key, setting in shared.items() if key not in students} | own
    return _validate(below | _model_keys(given) | given)


def _with_teacher(student: Config, teacher: Config, given: Settings) -> Config:
    """`teacher_overrides` becomes all that the teacher's model has of its own."""
    free = [*schema.RECORDED_KEYS, *schema.Computation.model_fields]
    free += ["model_name", "override_model_config", "load_parameters_path"]
    ours, theirs = student.public(), teacher.public()
    differing = {key: value for key, value in theirs.items() if value != ours[key]}
    for key in (key for key in given if key in differing and key not in free):
        raise given[key].fault(
            f"{key} is {shorten(theirs[key])} for the teacher and {shorten(ours[key])} for the "
            "student, but they share one job; give it once, outside teacher_overrides"
        )
    own = {key: differing[key] for key in free if key in differing}
    own["load_parameters_path"] = teacher.load_parameters_path
    return student.model_copy(update={"teacher_overrides": own})


@functools.cache
def defaults() -> Config:
    return _validate(_base())


@functools.cache
def _base() -> Settings:
    return _read_file(str(PACKAGED / "base.yml"))


def _read_file(path: str) -> Settings:
    try:
        return values.parse_file(storage.read(path, 0, values.MAX_CHARACTERS + 1), path)
    except OSError as error:
        raise UserError(f"the config {path} cannot be read: {error.strerror or error}") from None


def _locate(name: str, folder: str, referrer: str = "") -> str:
    """In the folder, else among the packaged configs. A file is never its own base."""
    own = name if storage.is_remote(name) else os.path.join(folder, os.path.expanduser(name))
    for path in storage.absolute(own), str(PACKAGED / _MAXTEXT_FOLDER.sub("", name)):
        if path != referrer and storage.exists(path):
            return path
    if referrer:
        raise UserError(f"{referrer}: its base_config, {name}, is neither beside it nor packaged")
    raise UserError(
        f"there is no config file {shorten(name, 200)}; give a .yml file first, then key=value"
    )


def _read_chain(path: str, seen: tuple[str, ...] = ()) -> Settings:
    if path in seen or len(seen) >= MAX_CHAIN:
        raise UserError(f"{path}: base_config leads in a circle, or through over {MAX_CHAIN} files")
    settings = _read_file(path)
    if len(settings.keys() & _base().keys()) > 0.8 * len(_base()):
        settings = _changes_in_copy_of_base(settings)
    base = settings.pop("base_config", Setting("")).value
    if values.is_null(base):
        return settings
    return _read_chain(_locate(str(base), os.path.dirname(path), path), (*seen, path)) | settings


def _changes_in_copy_of_base(settings: Settings) -> Settings:
    """A copy of base.yml restates every default, and those must not win over a model file."""

    def is_default(key: str, value: Any) -> bool:
        if key == "hardware" and value == "tpu":  # MaxText's default; ours is to detect.
            return True
        if key in _IDLE_OVERRIDES:
            return value == _IDLE_OVERRIDES[key]
        return key in _base() and values.typed(value) == values.typed(_base()[key].value)

    return {key: s for key, s in settings.items() if not is_default(key, s.value)}


def _read_overrides(arguments: Sequence[str], environment: Mapping[str, str]) -> Settings:
    settings = {}
    for index, argument in enumerate(arguments):
        key, equals, text = argument.partition("=")
        if not equals:
            # `hf_access_token= TOKEN` is an easy slip, and the token must not be echoed.
            after_token = index and "hf_access_token" in arguments[index - 1]
            what = "the argument after hf_access_token" if after_token else shorten(argument)
            raise UserError(f"{what} is not key=value; a config file must come first")
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        settings[key] = Setting(text := text[1:-1] if quoted else text)
        if key in _MAPS and text.lstrip().startswith("{"):
            inner = values.parse_file(settings.pop(key).value.encode(errors="replace"), key)
            settings |= {f"{key}.{name}": setting for name, setting in inner.items()}
    for name, text in environment.items():
        if name.startswith("M_"):
            if (key := name[2:].lower()) in settings:
                raise UserError(f"{key} is given both as an argument and as {name}; drop one")
            settings[key] = Setting(text, f"the variable {name}")
    return settings


def _model_file(given: Settings) -> Settings:
    setting = given.get("model_name", Setting("default"))
    if setting.value == "default" or values.is_null(setting.value):
        return {}
    names = sorted(path.stem for path in PACKAGED.glob("models/*.yml"))
    if setting.value not in names:
        raise setting.fault(
            f"model_name={shorten(setting.value)} is not packaged; choose from "
            f"{', '.join(names)}, or give the architecture's keys yourself"
        )
    return _read_file(str(PACKAGED / "models" / f"{setting.value}.yml"))


def _model_keys(given: Settings) -> Settings:
    """From the weights that are named, and from the model file."""
    from_file = _model_file(given)
    return _weights_keys(given, from_file) or from_file


def _weights_keys(given: Settings, from_file: Settings) -> Settings:
    """Empty unless the weights record their architecture."""
    for key in "load_parameters_path", "load_full_state_path":
        if key not in given or values.is_null(path := str(given[key].value)):
            continue
        token = str(given.get("hf_access_token", Setting("")).value)
        token = "" if values.is_null(token) else token
        if key == "load_parameters_path" and (model := huggingface.locate(path, token)):
            theirs = huggingface_settings.architecture(model)
            _require_agreement(theirs, from_file, given, path)
            return from_file | _as_settings(
                theirs | huggingface_settings.tokenizer(model), given, path
            )
        if found := record.read_record(record.items_folder(path)):
            stored = {k: v for k, v in found.config.items() if k in schema.RECORDED_KEYS}
            recorded = _as_settings(stored, given, path)
            # A model file has MaxText's conventions, which Hugging Face's weights do not follow.
            return from_file | recorded if found.origin else recorded | from_file
    return {}


def _as_settings(keys: Mapping[str, Any], given: Settings, origin: str) -> Settings:
    """A path and its type go together, so a user's choice of one drops both."""
    chosen = tuple(
        prefix
        for prefix in ("tokenizer_", "chat_template")
        if any(key.startswith(prefix) for key in given)
    )
    kept = {key: value for key, value in keys.items() if not key.startswith(chosen)}
    if "tokenizer_type" in given and given["tokenizer_type"].value == keys.get("tokenizer_type"):
        kept["tokenizer_path"] = keys["tokenizer_path"]
    return {key: Setting(value, origin) for key, value in kept.items()}


def _require_agreement(
    theirs: Mapping[str, Any], from_file: Settings, given: Settings, path: str
) -> None:
    sizes = {key: setting for key, setting in from_file.items() if key.startswith("base_")}
    fixed = [*huggingface_settings.CONVENTIONS, "decoder_block", "mlp_activations"]
    for key, setting in (sizes | {key: given[key] for key in fixed if key in given}).items():
        value = _coerce(key, setting.value)
        if values.typed(value or "") != values.typed(
            theirs[key] if isinstance(value, list) else str(theirs[key])
        ):
            raise setting.fault(
                f"{key}={shorten(setting.value)} would misread {path}, which has {theirs[key]}; "
                "remove that key or model_name, as the weights bring their own architecture"
            )


def _coerce(key: str, value: Any) -> Any:
    """What pydantic does not do for text: empty values, lists, and whole numbers such as 1e3."""
    annotation = Config.model_fields[key].annotation
    choices = typing.get_args(annotation)
    if list in map(typing.get_origin, (annotation, *choices)):
        if type(None) in choices and values.is_null(value):
            return None
        value = values.parse_argument(value, key) if isinstance(value, str) else value
        return [value] if isinstance(value, str) else value
    if values.is_null(value) and key != "prompt":
        if value and "none" in choices:
            return "none"
        return "" if annotation is str or "" in choices else None
    if annotation is int and isinstance(value, str) and re.fullmatch(r"[\d.]+e\+?\d\d?", value):
        return values.typed(value)
    return value


def _validate(settings: Settings) -> Config:
    try:
        return Config(**{key: _coerce(key, settings[key].value) for key in Config.model_fields})
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        setting = settings[key := str(error["loc"][0])]
        cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        shown = "..." if key == "hf_access_token" else shorten(setting.value)
        raise setting.fault(f"{key}={shown} is not accepted: {cause}") from None


def without_token(arguments: Sequence[str]) -> list[str]:
    kept = (word for word in arguments if "hf_access_token" not in word.partition("=")[0])
    return [re.sub(r"""['"]?hf_access_token['"]?\s*:[^,}]*,?""", "", word) for word in kept]


def changed_keys(config: Config, among: Sequence[str] = ()) -> list[str]:
    """Arguments for the keys that differ from their defaults. The secret one is never there."""
    ours, base = config.public(), defaults().public()
    keys = [key for key in among or ours if key in ours and ours[key] != base[key]]
    return [f"{key}={ours[key]}" for key in keys]
