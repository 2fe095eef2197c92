"""Reads a checkpoint, ours or MaxText's, into any stacking of layers and onto any mesh."""

import dataclasses
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from maxtext.checkpoints.checksum import checksum, checksums
from maxtext.checkpoints.record import Damaged, Record, require_arrays
from maxtext.errors import UserError
from maxtext.io import orbax_s3
from maxtext.models import params
from maxtext.models.params import Leaves, Stacking, leaves_by_path, path_of
from maxtext.runtime import cluster, hardware

log = logging.getLogger(__name__)
_DIFFERENCES_SHOWN = 12
_GROUPS_TO_NARROW = 8
_ENCODER = re.compile("/(vision|audio)_encoder/")  # In MaxText's multimodal checkpoints.
_BARE_MOMENT = re.compile(r"^opt_state/inner_state.*?/(mu|nu)/(?!params/)")


class OtherOptimizer(UserError):
    """A checkpoint whose weights fit the run, and whose optimizer's state does not."""


def _in_items(path: str) -> str:
    """Returns a stored leaf's path as it would be in an `items` tree.

    MaxText's distillation saves a bare NNX model, as `model_params`. And under NNX, the moments of
    an optimizer that lies inside another, as with Muon, lack the level `params`.
    """
    if params.is_of_model(path):
        return f"params/params/{path.removesuffix('/value')}"
    return _BARE_MOMENT.sub(r"\g<0>params/", path)


def _without_rngs(tree: dict[str, Any]) -> dict[str, Any]:
    leaves = traverse_util.flatten_dict(tree).items()
    return traverse_util.unflatten_dict({k: x for k, x in leaves if "rngs" not in k})


def _groups(stored: Leaves, expected: Leaves) -> Iterator[list[str]]:
    """Yields the names of the arrays to read together.

    An array is checked as it is stored, and then cast. So those that are cast to a narrower dtype
    are read a few at a time: all of them at once might not fit the devices.
    """
    narrowed = [
        name for name, x in expected.items() if x.dtype.itemsize < stored[name].dtype.itemsize
    ]
    limit = sum(expected[name].size for name in narrowed) / _GROUPS_TO_NARROW
    group, size = [], 0
    for name in narrowed:
        group.append(name)
        size += expected[name].size
        if size >= limit:
            yield group
            group, size = [], 0
    if rest := group + sorted(expected.keys() - set(narrowed)):
        yield rest


def _as_stored(wanted: jax.ShapeDtypeStruct, stored: Any) -> jax.ShapeDtypeStruct:
    """Returns the abstract array with its stored dtype. One that must be cast goes to a device."""
    if wanted.dtype == stored.dtype:
        return wanted
    sharding = jax.NamedSharding(wanted.sharding.mesh, wanted.sharding.spec)
    return jax.ShapeDtypeStruct(wanted.shape, stored.dtype, sharding=sharding)


def _cast(array: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    if array.dtype == wanted.dtype:
        return array
    return jax.device_put(array.astype(wanted.dtype), wanted.sharding)


@dataclasses.dataclass
class Checkpoint:
    """An Orbax checkpoint whose metadata has been read."""

    items: str  # Its folder.
    origin: str  # The key or the run that led here, for messages.

    def __post_init__(self) -> None:
        require_arrays(self.items, self.origin)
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

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each stored array, by path."""
        return {name: tuple(getattr(x, "shape", ())) for name, x in self._stored().items()}

    def restore(
        self,
        abstract: dict[str, Any],
        stacking: Stacking,
        record: Record | None = None,
        only: Collection[str] | None = None,
    ) -> Any:
        """Returns the stored arrays, with the structure, dtypes and shardings of `abstract`.

        Args:
          abstract: "params" alone, or all of the checkpoint's top-level keys. Each must fit whole.
          stacking: of the model. The checkpoint may be scanned where `abstract` is not, or the
            reverse.
          record: the checkpoint's, if it is ours. The arrays are checked against its checksums.
          only: the paths, in the model's tree, of the parameters to read. The result lacks the
            others. Before version 3, a record has no checksum of such a part.
        """
        stored = {k: leaf for k, leaf in self._stored().items() if k.partition("/")[0] in abstract}
        if others := set(filter(_ENCODER.search, stored)):
            log.info(
                "Leaving out the %d arrays of a vision encoder or an audio encoder", len(others)
            )
            stored = {name: leaf for name, leaf in stored.items() if name not in others}
        described = record.arrays if record else {}
        described = {k: entry for k, entry in described.items() if k.partition("/")[0] in abstract}
        if described:
            self._require_as_described(stored, described)
        wanted = leaves_by_path(abstract)
        expected = stacking.restack_abstract(wanted, stacking.is_scanned(stored))
        self._require_fit(stored, expected)
        if only is not None:
            wanted = {_in_items(path): wanted[_in_items(path)] for path in only}
            abstract = params.unflatten(wanted)
            expected = stacking.restack_abstract(wanted, stacking.is_scanned(stored))
        dtypes = {(str(stored[name].dtype), str(x.dtype)) for name, x in expected.items()}
        for old, new in sorted(dtypes):
            if old != new:
                log.info("Casting the checkpoint's %s arrays to %s", old, new)

        # Versions 1 and 2 have at most one sum, of the parameters or of the whole state.
        expected_sum = None
        if record and not described and only is None:
            expected_sum = record.weights_checksum if len(abstract) == 1 else record.checksum
        arrays: Leaves = {}
        total = 0
        for names in _groups(stored, expected):
            read = self._read({name: _as_stored(expected[name], stored[name]) for name in names})
            if described:
                self._require_checksums(read, described)
            elif expected_sum is not None:
                total += checksum(read)
            arrays |= {name: _cast(read.pop(name), expected[name]) for name in names}
        if expected_sum not in (None, total % 2**32):
            raise self._damaged("its values are not those that were saved")
        arrays = stacking.restack(arrays, wanted)
        return jax.tree.map_with_path(lambda path, _: arrays[path_of(path)], abstract)

    def _read(self, wanted: Leaves) -> Leaves:
        """Returns some of the stored arrays, with the shardings of these abstract ones."""
        top_keys = {name.partition("/")[0] for name in wanted}
        tree = {key: self._tree[key] for key in sorted(top_keys) if key in self._tree}
        tree = tree or _without_rngs(self._tree)  # A bare model.
        target = jax.tree.map_with_path(
            lambda path, _: wanted.get(_in_items(path_of(path)), ocp.PLACEHOLDER), tree
        )
        how = ocp.checkpoint_utils.construct_restore_args(target)
        args = ocp.args.PyTreeRestore(target, how, partial_restore=True)
        failure: object = None
        try:
            restored = leaves_by_path(self._handler.restore(self._path, args=args))
        except Exception as error:  # Orbax wraps the errors of a read in a bare Exception.
            if hardware.is_out_of_memory(error):
                raise MemoryError(str(error)) from None
            failure = error.__cause__ or error
        if (failed := cluster.gather(failure is not None)).any():
            raise self._damaged(failure or f"process {failed.argmax()} failed to read its part")
        return {_in_items(name): x for name, x in restored.items() if _in_items(name) in wanted}

    def _require_as_described(self, stored: Leaves, described: Leaves) -> None:
        """Raises Damaged for an array that is missing or misshapen, so the keys are not blamed."""
        for name in sorted(stored | described):
            leaf, entry = stored.get(name), described.get(name, {})
            found = str(getattr(leaf, "dtype", "")), list(getattr(leaf, "shape", ()))
            if found != (entry.get("dtype"), entry.get("shape")):
                raise self._damaged(f"{name} is not the array that was saved")

    def _require_checksums(self, arrays: Leaves, described: Leaves) -> None:
        for name, found in checksums(arrays).items():
            if found.ordered != described[name]["checksum"]:
                raise self._damaged(f"the values of {name} are not those that were saved")

    def _stored(self) -> Leaves:
        return {_in_items(name): x for name, x in leaves_by_path(_without_rngs(self._tree)).items()}

    def _require_fit(self, stored: Leaves, expected: Leaves) -> None:
        def shape(leaves: Leaves, name: str) -> str:
            return str(list(getattr(leaves[name], "shape", ()))) if name in leaves else "absent"

        # The moments repeat whatever is wrong with the parameters, so those come first.
        names = sorted(stored | expected, key=lambda name: (not name.startswith("params"), name))
        names = [name for name in names if shape(stored, name) != shape(expected, name)]
        differences = [
            f"  {name}: {shape(stored, name)} in the checkpoint, {shape(expected, name)} here"
            for name in names
        ]
        if differences:
            lines = differences[:_DIFFERENCES_SHOWN]
            if more := len(differences) - len(lines):
                lines.append(f"  and {more} more")
            is_of_optimizer = all(name.startswith("opt_state/") for name in names)
            raise (OtherOptimizer if is_of_optimizer else UserError)(
                f"{self.origin}: {self.items} does not fit this run; give the model and optimizer "
                "keys that it was trained with.\n" + "\n".join(lines)
            )

    def _damaged(self, error: object) -> UserError:
        # TensorStore ends its messages with its own source lines and settings.
        cause = " ".join(str(error).partition(" [source locations=")[0].split())
        return Damaged(f"{self.origin}: {self.items} cannot be read: {cause[:500]}")
