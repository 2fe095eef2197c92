"""Finds the frozen weights that a LoRA run's checkpoint leaves out, and verifies them.

Such a checkpoint's record has a `Base`: where they are, and a fingerprint of what was there.
"""

from collections.abc import Iterator

from maxtext.checkpoints.huggingface import folder
from maxtext.checkpoints.record import Base, Record, step_folder
from maxtext.checkpoints.source import HuggingFaceSource, WeightSource, open_weights
from maxtext.errors import UserError
from maxtext.models import params
from maxtext.models.weights import Role, Tree

COPY = "base_weights"  # In a run's folder: its own copy, as a checkpoint of step 0.


def own_paths(weights: Tree, has_embeddings: bool) -> frozenset[str]:
    """Returns the paths of the weights that such a checkpoint holds: all that a step can change."""
    tables = (Role.EMBEDDING, Role.HEAD) if has_embeddings else ()
    return params.with_role(weights, Role.ADAPTER, Role.BALANCE, *tables)


def reference_to(source: WeightSource, has_embeddings: bool, is_copy: bool = False) -> Base:
    """Returns the `Base` that names these weights. Every process must call it."""
    return Base(
        path=source.name,
        revision=source.revision,
        is_copy=is_copy,
        fingerprint=source.fingerprint,
        has_embeddings=has_embeddings,
    )


def open_base(items: str, record: Record, hub_token: str, moved_to: str = "") -> WeightSource:
    """Returns the base of the checkpoint in `items`. Every process must call it.

    `moved_to` is another place to look.

    Raises:
      UserError: if it is gone, or is not what the run trained on.
    """
    base, has_changed = record.base, False
    assert base
    for source in _candidates(items, base, hub_token, moved_to):
        if source.fingerprint == base["fingerprint"]:
            return source
        has_changed = True
    cause = "holds other weights now" if has_changed else "cannot be read"
    raise UserError(
        f"{items} holds only a LoRA run's adapter, and its base, {base['path']}, {cause}. Restore "
        "that. If it has moved, give its new place as load_parameters_path: with the same other "
        f"keys and run_name={record.config['run_name']} to resume the run, or else with "
        f"lora.lora_restore_path={step_folder(items)}"
    )


def _candidates(items: str, base: Base, hub_token: str, moved_to: str) -> Iterator[WeightSource]:
    run = step_folder(step_folder(step_folder(items)))
    places = [
        (f"{run}/{COPY}/0/items" if base["is_copy"] else "", None),
        (base["path"], base["revision"]),
        (base["path"], None),  # A mirror of the hub may serve only the newest commit.
        (moved_to, None),
    ]
    for path, revision in dict.fromkeys(places):
        if path and (source := _open(path, revision, hub_token)):
            yield source


def _open(path: str, revision: str | None, hub_token: str) -> WeightSource | None:
    """Returns the weights at a path, or at a commit of the hub; None if there are none."""
    try:
        if revision:
            pinned = folder.Folder(path, True, hub_token, revision=revision)
            return HuggingFaceSource(pinned)
        source = open_weights(path, hub_token)
        source.require_present()
    except (UserError, FileNotFoundError):
        return None
    return source
