"""Reads a checkpoint, ours or MaxText's, into any stacking of layers and onto any mesh."""

import dataclasses
import logging
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.record import Damaged
from maxtext.errors import UserError
from maxtext.io import orbax_s3, storage
from maxtext.models import params
from maxtext.models.params import Leaves, Stacking, leaves_by_path, path_of
from maxtext.runtime import cluster, hardware

log = logging.getLogger(__name__)
_DIFFERENCES_SHOWN = 12


def _in_items(path: str) -> str:
    """Returns a stored leaf's path as it would be in an `items` tree.

    MaxText's distillation saves a bare NNX model, as `model_params`.
    """
    return f"params/params/{path.removesuffix('/value')}" if params.is_of_model(path) else path


def _without_rngs(tree: dict[str, Any]) -> dict[str, Any]:
    leaves = traverse_util.flatten_dict(tree).items()
    return traverse_util.unflatten_dict({k: x for k, x in leaves if "rngs" not in k})


@dataclasses.dataclass
class Checkpoint:
    """An Orbax checkpoint whose metadata has been read."""

    items: str  # Its folder.
    origin: str  # The key or the run that led here, for messages.

    def __post_init__(self) -> None:
        if not storage.exists(f"{self.items}/_METADATA"):
            raise Damaged(
                f"{self.origin}: there is no Orbax checkpoint at {self.items}; "
                "give a folder such as .../checkpoints/STEP/items, or one with a config.json"
            )
        orbax_s3.enable(self.items)
        # Not a Checkpointer: its barriers would hang if the files of only one host were damaged.
        self._handler, self._path = ocp.PyTreeCheckpointHandler(), epath.Path(self.items)
        try:
            self._tree = self._handler.metadata(self._path).tree
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(error) from None

    def vocab_size(self, default: int) -> int:
        """Returns the rows of the stored embedding, or `default` if there is none."""
        table = self._stored().get(_in_items(params.EMBEDDING))
        return default if table is None else table.shape[0]

    def restore(
        self, abstract: dict[str, Any], stacking: Stacking, expected_sum: int | None = None
    ) -> Any:
        """Returns the stored arrays, with the structure, dtypes and shardings of `abstract`.

        Args:
          abstract: some of the checkpoint's top-level keys, each of which must fit whole.
          stacking: of the model. The checkpoint may be scanned where `abstract` is not, or the
            reverse.
          expected_sum: the checksum of those arrays, if it is known.
        """
        stored = {k: leaf for k, leaf in self._stored().items() if k.partition("/")[0] in abstract}
        wanted = leaves_by_path(abstract)
        expected = stacking.restack_abstract(wanted, stacking.is_scanned(stored))
        self._require_fit(stored, expected)
        dtypes = {(str(stored[name].dtype), str(x.dtype)) for name, x in expected.items()}
        casts = sorted((old, new) for old, new in dtypes if old != new)
        for old, new in casts:
            log.info("Casting the checkpoint's %s arrays to %s", old, new)

        tree = {key: self._tree[key] for key in abstract if key in self._tree}
        tree = tree or _without_rngs(self._tree)  # A bare model.
        target = jax.tree.map_with_path(lambda path, _: expected[_in_items(path_of(path))], tree)
        how = ocp.checkpoint_utils.construct_restore_args(target)
        args = ocp.args.PyTreeRestore(target, how, partial_restore=True)
        failure: object = None
        try:
            restored = leaves_by_path(self._handler.restore(self._path, args=args))
        except Exception as error:  # Orbax wraps the errors of a read in a bare Exception.
            if hardware.is_out_of_memory(error):
                raise MemoryError(str(error)) from None
            failure = error
        if (failed := cluster.gather(failure is not None)).any():
            raise self._damaged(failure or f"process {failed.argmax()} failed to read its part")
        arrays = {_in_items(name): restored.pop(name) for name in list(restored)}
        if expected_sum is not None and not casts and checksum(arrays) != expected_sum:
            raise self._damaged("its values are not those that were saved")
        arrays = stacking.restack(arrays, wanted)
        return jax.tree.map_with_path(lambda path, _: arrays[path_of(path)], abstract)

    def _stored(self) -> Leaves:
        return {_in_items(name): x for name, x in leaves_by_path(_without_rngs(self._tree)).items()}

    def _require_fit(self, stored: Leaves, expected: Leaves) -> None:
        def shape(leaves: Leaves, name: str) -> str:
            return str(list(getattr(leaves[name], "shape", ()))) if name in leaves else "absent"

        # The moments repeat whatever is wrong with the parameters, so those come first.
        names = sorted(stored | expected, key=lambda name: (not name.startswith("params"), name))
        differences = [
            f"  {name}: {shape(stored, name)} in the checkpoint, {shape(expected, name)} here"
            for name in names
            if shape(stored, name) != shape(expected, name)
        ]
        if differences:
            lines = differences[:_DIFFERENCES_SHOWN]
            if more := len(differences) - len(lines):
                lines.append(f"  and {more} more")
            raise UserError(
                f"{self.origin}: {self.items} does not fit this run; give the model and optimizer "
                "keys that it was trained with.\n" + "\n".join(lines)
            )

    def _damaged(self, error: object) -> UserError:
        return Damaged(f"{self.origin}: {self.items} cannot be read: {str(error)[:500]}")
