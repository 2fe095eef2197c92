"""The Hugging Face hub. The access token goes to its client and nowhere else."""

import logging
from collections.abc import Sequence

from maxtext.errors import UserError
from maxtext.io import storage

_TOKEN_ADVICE = "If it is gated or private, accept its terms and set hf_access_token or HF_TOKEN"


def download(repository: str, names: Sequence[str], token: str) -> dict[str, str]:
    """Local paths of those of the files that the repository has. It must have the first."""
    import huggingface_hub
    from huggingface_hub import errors

    paths = {}
    for name in names:
        try:
            paths[name] = huggingface_hub.hf_hub_download(repository, name, token=token or None)
        except Exception as error:  # Its network errors share no base class with its own.
            # A file that is out of reach is not thereby absent, unless the cache remembers so.
            absent = isinstance(error, errors.EntryNotFoundError) and (
                not isinstance(error, errors.LocalEntryNotFoundError)
                or huggingface_hub.try_to_load_from_cache(repository, name) is not None
            )
            absent |= _status(error.__cause__) == 404  # A mirror may not say what is missing.
            if not (absent and paths):
                raise _refusal(f"{name} of {repository}", error) from None
    return paths


def dataset_files(
    path: str, name: str, folder: str, pattern: str, split: str, token: str
) -> list[storage.File]:
    """The files of one split of a data set. They are read where they are, as far as is needed."""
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
        raise _refusal(f"the data set {path}", error) from None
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
    filesystem = huggingface_hub.HfFileSystem(token=token or None)
    # The URL names a commit, so it is the version too.
    return storage.File(url, filesystem.size(url), "", filesystem)


def _status(error: BaseException | None) -> int | str:
    return getattr(getattr(error, "response", None), "status_code", "")


def _refusal(what: str, error: Exception) -> UserError:
    # Not the error's whole text: it may quote the request, and with it the token.
    status = _status(error) or _status(error.__cause__)
    return UserError(
        f"cannot get {what}: it is not a local path, and the Hugging Face hub gave "
        f"{type(error).__name__} {status}".rstrip()
        + f". Check the name. {_TOKEN_ADVICE}"
    )
