"""Opens the tokenizer and chat template that the keys name, or a checkpoint's copy of them.

The copy stands in only for the paths that it was made from. A resumed run keeps to it even if those
files have changed, as its place in the data depends on them. Any other command obeys its keys, and
takes the copy only for files that are gone.
"""

import dataclasses
import logging

from maxtext.checkpoints.tokenizer_copy import PATH_KEYS, TEMPLATE_FILE, TokenizerCopy
from maxtext.configs import loader, model_names, teacher
from maxtext.configs.schema import Config
from maxtext.data.text import bundled, tokenizer_folder
from maxtext.data.text.tokenizers import Tokenizer, load_tokenizer
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs.builders import data

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Opened:
    """A tokenizer, or None for data of token ids; and the files of a copy of it, by name."""

    tokenizer: Tokenizer | None
    files: dict[str, bytes]


def with_recorded_paths(c: Config, copy: TokenizerCopy | None) -> Config:
    """Returns the config with the paths that the copy was made from spelled as it records them.

    That is absolutely: a relative path that now leads nowhere would pass for a name on the hub.
    """
    return c.model_copy(update={key: copy.keys[key] for key in _copied(c, copy)}) if copy else c


def open_tokenizer(c: Config, copy: TokenizerCopy | None, is_resuming: bool) -> Opened:
    """Returns the config's tokenizer. `copy` is that of the run's checkpoint, or of its weights."""
    if not copy:
        return _open(c)
    keys = _copied(c, copy)
    if gone := [key for key in keys if _is_gone(getattr(c, key))]:
        log.info(f"{_named(c, gone)}: not there any more. Using the copy in {copy.owner}")
        c, keys = _with_copy(c, copy, gone), [key for key in keys if key not in gone]
    if not keys:
        return _open(c)
    try:
        opened = _open(c)
    except UserError as error:
        opened = _open(_with_copy(c, copy, keys))  # It fails too, if these files are not to blame.
        log.warning(f"Using the tokenizer and chat template in {copy.owner}, as {error}")
        return opened
    if not (changed := [key for key in keys if copy.differs_from(key, opened.files)]):
        return opened
    change = f"{_named(c, changed)}: changed since {copy.owner} was saved"
    if is_resuming and not c.restart_data:
        log.warning(
            f"{change}. The run keeps that copy; restart_data=True would take the new files"
        )
        return _open(_with_copy(c, copy, changed))
    advice = "" if is_resuming else f"; without {' and '.join(changed)}, that copy would be"
    log.warning(f"{change}. The new files are used{advice}")
    return opened


def _copied(c: Config, copy: TokenizerCopy) -> list[str]:
    """Returns the keys that name what the copy was made from."""
    return [key for key in PATH_KEYS if copy.is_copy_of(key, getattr(c, key))]


def _is_gone(path: str) -> bool:
    is_on_hub = not (path.startswith("/") or storage.is_remote(path))
    return not is_on_hub and not storage.exists(path)


def _named(c: Config, keys: list[str]) -> str:
    return " and ".join(f"{key}={getattr(c, key)}" for key in keys)


def _with_copy(c: Config, copy: TokenizerCopy, keys: list[str]) -> Config:
    copy.check()
    changes = {key: copy.paths[key] for key in keys}
    if "tokenizer_path" in keys and c.tokenizer_type != "bytes":
        changes["tokenizer_type"] = copy.keys["tokenizer_type"]
    return c.model_copy(update=changes)


def _type_of_file(c: Config) -> str:
    """Returns tokenizer_type, or the file's own type where the key has only a default."""
    kind, path = c.tokenizer_type, c.tokenizer_path
    if kind == "bytes" or not path:
        return kind
    if theirs := bundled.absent_tokenizer(path):
        found = [theirs.kind]
    else:
        found = tokenizer_folder.kinds_at(path) if kind in _default_types(c) else []
    if not found or kind in found:
        return kind
    log.info(f"{path} is a {found[0]} tokenizer, so tokenizer_type={found[0]}")
    return found[0]


def _default_types(c: Config) -> list[str]:
    """Returns what the packaged files set tokenizer_type to: base.yml, a model's, the job's."""
    names = c.model_name, c.teacher_overrides.get("model_name", "")
    of_job = loader.defaults(teacher.BASE_FILE if teacher.has_teacher(c) else "")
    of_models = (model_names.packaged_value(name, "tokenizer_type") for name in names)
    return [loader.defaults().tokenizer_type, of_job.tokenizer_type, *of_models]


def _open(c: Config) -> Opened:
    config = data.tokenizer_config(c.model_copy(update={"tokenizer_type": _type_of_file(c)}))
    tokenizer = load_tokenizer(config, c.vocab_size)
    files = dict(tokenizer.files) if tokenizer else {}
    if c.chat_template_path:  # A template that is given as text is among the recorded keys.
        files[TEMPLATE_FILE] = config.chat_template.encode()
    return Opened(tokenizer, files)
