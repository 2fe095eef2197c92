"""Downloads models and lists data sets from the Hugging Face hub.

The access token goes to the hub's client and nowhere else, not even into an error message.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import IO, Any

from maxtext.errors import UserError
from maxtext.io import buckets, storage

_TOKEN_ADVICE = "If it is gated or private, accept its terms and set hf_access_token or HF_TOKEN"
# Inside `asking_once`: the local path by repository, revision and name. Empty if there is no file.
_answers: list[dict[tuple[str, str | None, str], str]] = []
log = logging.getLogger(__name__)


class Unavailable(UserError):
    """A file or data set could not be got from the hub. The message suggests checking its name.

    Attributes:
      cause: the cause and the fix without that suggestion, for a caller that chose the name itself.
    """

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


@dataclasses.dataclass(frozen=True)
class _HubFile(storage.File):
    """A file on the hub, with the client that holds the token for it."""

    client: Any = dataclasses.field(repr=False, compare=False)

    def open(self) -> IO[bytes]:
        return buckets.buffered(self.client.open(self.path, "rb"))

    def is_unchanged(self) -> bool:
        return True  # Its URL names a commit.


@contextlib.contextmanager
def asking_once() -> Iterator[None]:
    """Makes `download` remember what the hub has said of each file, until the context ends.

    A command opens its model several times, and would else wait for the hub each time.
    """
    _answers.append({})
    try:
        yield
    finally:
        _answers.pop()


def download(
    repository: str,
    names: Sequence[str],
    token: str,
    rare: Sequence[str] = (),
    revision: str | None = None,
) -> dict[str, str]:
    """Downloads the named files of a model repository, and returns their local paths by name.

    The first file must exist. Others that the repository lacks are left out. Offline, so are the
    `rare` ones that the hub's cache knows nothing about, with a warning. `revision` is a commit;
    None takes the newest.
    """
    import huggingface_hub
    from huggingface_hub import errors

    paths: dict[str, str] = {}
    answers = _answers[-1] if _answers else {}
    for name in names:
        if (file := (repository, revision, name)) in answers and (answers[file] or paths):
            paths |= {name: answers[file]} if answers[file] else {}
            continue
        try:
            paths[name] = huggingface_hub.hf_hub_download(
                repository, name, revision=revision, token=token or None
            )
        except Exception as error:  # Its network errors share no base class with its own.
            # Offline, a file counts as absent only if the hub's cache has recorded that it is.
            absent = isinstance(error, errors.EntryNotFoundError) and (
                not isinstance(error, errors.LocalEntryNotFoundError)
                or huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
                is not None
            )
            absent |= _status(error.__cause__) == 404  # A mirror may not say what is missing.
            if not absent and name in rare and isinstance(error, errors.LocalEntryNotFoundError):
                log.warning(
                    "The hub is out of reach, so %s is taken to have no %s", repository, name
                )
            elif not (absent and paths):
                raise _refusal(f"{name} of {repository}", repository, error) from None
        answers[file] = paths.get(name, "")
    return paths


def dataset_files(
    path: str, name: str, folder: str, pattern: str, split: str, token: str
) -> list[storage.File]:
    """Returns the files of one split of a data set. They are streamed later, not downloaded."""
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"hf_path={path} needs the `hf` extra: run `pip install '.[hf]'` in the project's "
            "folder, or download the files and name them with dataset_type=files"
        ) from None
    logging.getLogger("datasets").setLevel(logging.ERROR)
    try:
        builder = datasets.load_dataset_builder(
            path, name or None, folder or None, {split: pattern} if pattern else None,
            token=token or None,
        )  # fmt: skip
    except Exception as error:
        raise _refusal(f"the data set {path}", path, error) from None
    splits = builder.config.data_files
    if split not in splits:
        raise UserError(
            f"the data set {path} has no split {split!r}, only {list(map(str, splits))}"
        )
    return [_describe(url, token) for url in splits[split]]


def _describe(url: str, token: str) -> storage.File:
    import huggingface_hub

    if not url.startswith("hf://"):  # hf_path may be a local folder.
        return storage.find(url)[0]
    client = huggingface_hub.HfFileSystem(token=token or None)
    # The URL names a commit, so the file needs no other version.
    return _HubFile(url, client.size(url), "", client)


def _status(error: BaseException | None) -> int | str:
    return getattr(getattr(error, "response", None), "status_code", "")


def _refusal(what: str, repository: str, error: Exception) -> Unavailable:
    # The error's own text is left out: it may quote the request, and with it the token.
    status = _status(error) or _status(error.__cause__)
    return Unavailable(
        f"cannot get {what}: it is not a local path, and the Hugging Face hub gave "
        f"{type(error).__name__} {status}".rstrip()
        + f". Check the name. {_TOKEN_ADVICE}",
        _cause(repository, status),
    )


def _cause(repository: str, status: int | str) -> str:
    if status in (401, 403):
        return (
            f"access to {repository} is refused (status {status}). If it is gated, accept its "
            "terms on the hub, and set hf_access_token or HF_TOKEN"
        )
    if status:
        return f"asking for {repository} gave status {status}"
    return (
        f"the hub is out of reach, and its cache lacks {repository}. Check the network, "
        "HF_ENDPOINT and HF_HUB_OFFLINE"
    )
