"""Reads a checkpoint, ours or MaxText's, into any stacking of layers and onto any mesh."""

import collections
import dataclasses
import logging
import re
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util
from jax.sharding import NamedSharding, PartitionSpec

from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.record import Damaged
from maxtext.errors import UserError
from maxtext.io import orbax_s3, storage
from maxtext.models.weights import LAYER_AXIS, without_layer_axis
from maxtext.runtime import cluster, hardware

log = logging.getLogger(__name__)
_DIFFERENCES_SHOWN = 12
_LAYER = re.compile(r"/layers_(\d+)/")

Leaves = dict[str, Any]  # By path, as in "params/params/decoder/decoder_norm/scale".


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _leaves(tree: Any) -> Leaves:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _in_items(name: str) -> str:
    """MaxText's distillation saves a bare NNX model, as `model_params`."""
    is_bare = name.startswith(("decoder/", "token_embedder/"))
    return f"params/params/{name.removesuffix('/value')}" if is_bare else name


def _without_rngs(tree: dict[str, Any]) -> dict[str, Any]:
    leaves = traverse_util.flatten_dict(tree).items()
    return traverse_util.unflatten_dict({k: x for k, x in leaves if "rngs" not in k})


def _is_stacked(leaves: Leaves) -> bool:
    return any("/layers/" in name for name in leaves)


def _of_layer(name: str, layer: int) -> str:
    return name.replace("/layers/", f"/layers_{layer}/")


def _as_stored(wanted: Leaves, stacked: bool) -> Leaves:
    """The shapes and shardings that the wanted leaves have under the checkpoint's stacking."""
    if stacked == _is_stacked(wanted):
        return wanted
    layers = len({match[1] for match in map(_LAYER.search, wanted) if match})
    leaves: Leaves = {}
    for name, leaf in wanted.items():
        shape, spec = leaf.shape, tuple(leaf.sharding.spec)
        if "/layers/" in name:
            names = [_of_layer(name, layer) for layer in range(shape[LAYER_AXIS])]
            shape, spec = without_layer_axis(shape), without_layer_axis(spec)
        else:
            names = [_LAYER.sub("/layers/", name)]
            if names != [name]:
                shape = (*shape[:LAYER_AXIS], layers, *shape[LAYER_AXIS:])
                spec = (*spec[:LAYER_AXIS], None, *spec[LAYER_AXIS:])
        sharding = NamedSharding(leaf.sharding.mesh, PartitionSpec(*spec))
        leaves |= dict.fromkeys(names, jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding))
    return leaves


def _restack(arrays: Leaves, wanted: Leaves) -> Leaves:
    """Empties `arrays` as it goes, so that only one weight at a time exists twice."""
    uses = collections.Counter(_LAYER.sub("/layers/", name) for name in wanted)
    result = {}
    for name, leaf in wanted.items():
        if name in arrays:
            array = arrays.pop(name)
        elif match := _LAYER.search(name):
            stacked = _LAYER.sub("/layers/", name)
            array = jax.lax.dynamic_index_in_dim(arrays[stacked], int(match[1]), LAYER_AXIS, False)
            uses[stacked] -= 1
            if not uses[stacked]:
                del arrays[stacked]
        else:
            layers = [arrays.pop(_of_layer(name, i)) for i in range(leaf.shape[LAYER_AXIS])]
            array = jnp.stack(layers, LAYER_AXIS)
        result[name] = jax.device_put(array, leaf.sharding)
    return result


@dataclasses.dataclass
class Checkpoint:
    items: str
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
        table = self._stored().get("params/params/token_embedder/embedding")
        return default if table is None else table.shape[0]

    def restore(self, abstract: dict[str, Any], expected_sum: int | None = None) -> Any:
        """`abstract` has some of the checkpoint's top-level keys, each of which must fit whole."""
        stored = {k: leaf for k, leaf in self._stored().items() if k.partition("/")[0] in abstract}
        wanted = _leaves(abstract)
        expected = _as_stored(wanted, _is_stacked(stored))
        self._require_fit(stored, expected)
        dtypes = {(str(stored[name].dtype), str(x.dtype)) for name, x in expected.items()}
        casts = sorted((old, new) for old, new in dtypes if old != new)
        for old, new in casts:
            log.info("Casting the checkpoint's %s arrays to %s", old, new)

        tree = {key: self._tree[key] for key in abstract if key in self._tree}
        tree = tree or _without_rngs(self._tree)  # A bare model.
        target = jax.tree.map_with_path(lambda path, _: expected[_in_items(_name(path))], tree)
        how = ocp.checkpoint_utils.construct_restore_args(target)
        args = ocp.args.PyTreeRestore(target, how, partial_restore=True)
        failure: object = None
        try:
            restored = _leaves(self._handler.restore(self._path, args=args))
        except Exception as error:  # Orbax wraps the errors of a read in a bare Exception.
            if hardware.is_out_of_memory(error):
                raise MemoryError(str(error)) from None
            failure = error
        if (failed := cluster.gather(failure is not None)).any():
            raise self._damaged(failure or f"process {failed.argmax()} failed to read its part")
        arrays = {_in_items(name): restored.pop(name) for name in list(restored)}
        if expected_sum is not None and not casts and checksum(arrays) != expected_sum:
            raise self._damaged("its values are not those that were saved")
        arrays = _restack(arrays, wanted)
        return jax.tree.map_with_path(lambda path, _: arrays[_name(path)], abstract)

    def _stored(self) -> Leaves:
        return {_in_items(name): x for name, x in _leaves(_without_rngs(self._tree)).items()}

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
            more = len(differences) - _DIFFERENCES_SHOWN
            lines = differences[:_DIFFERENCES_SHOWN] + [f"  and {more} more"] * (more > 0)
            raise UserError(
                f"{self.origin}: {self.items} does not fit this run; give the model and optimizer "
                "keys that it was trained with.\n" + "\n".join(lines)
            )

    def _damaged(self, error: object) -> UserError:
        return Damaged(f"{self.origin}: {self.items} cannot be read: {str(error)[:500]}")
