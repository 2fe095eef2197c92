"""Paths in the parameter tree. No other file builds or takes apart the path of a block.

A path joins the tree's keys with "/". The names are MaxText's, and never change: checkpoints hold
them, and they seed the initial weights. For a group of blocks that is named GROUP:

    decoder/GROUP/...            scanned, if its cycle is one block
    decoder/GROUP/layers_J/...   scanned: block J of a longer cycle
    decoder/GROUP_I/...          not scanned: the group's block I, counted from 0

A group that `is_one_layer` has all the blocks of its cycle at decoder/GROUP, or for repeat I at
decoder/GROUP_I. One that is not `is_stacked` has its block J at decoder/GROUP/layers_J in a scanned
model, with no layer axis. One with a `block_name` has that in place of "layers".
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.sharding import NamedSharding, PartitionSpec

from maxtext.models.config import BlockConfig, Group
from maxtext.models.weights import LAYER_AXIS, Role, Tree, with_layer_axis, without_layer_axis
from maxtext.parallel import shares

EMBEDDING = "token_embedder/embedding"
FINAL_NORM = "decoder/decoder_norm/scale"
HEAD = "decoder/logits_dense/kernel"
_DECODER = "decoder"

Leaves = dict[str, Any]  # A tree's leaves, by path.


def flatten(tree: Tree) -> Leaves:
    """Returns the leaves of nested dicts by path."""
    return traverse_util.flatten_dict(tree, sep="/")


def unflatten(leaves: Leaves) -> Tree:
    """Returns the nested dicts that have these leaves."""
    return traverse_util.unflatten_dict(leaves, sep="/")


def path_of(keys: jax.tree_util.KeyPath) -> str:
    """Returns the path that `jax.tree.map_with_path` means by these keys."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def leaves_by_path(tree: Any) -> Leaves:
    """Returns the leaves of any pytree by path, such as those of an optimizer's state."""
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def subtree(tree: Tree, path: str) -> Any:
    """Returns the leaf or the subtree at a path."""
    for key in path.split("/"):
        tree = tree[key]
    return tree


def select(tree: Tree, paths: Collection[str]) -> Tree:
    """Returns a tree of only the leaves at these paths."""
    return unflatten({path: leaf for path, leaf in flatten(tree).items() if path in paths})


def merge(tree: Tree, part: Tree) -> Tree:
    """Returns the tree with the leaves of `part` added, or put in place of its own."""
    return unflatten(flatten(tree) | flatten(part))


def with_role(weights: Tree, *roles: Role) -> frozenset[str]:
    """Returns the paths of the `Weight`s that have one of these roles."""
    return frozenset(path for path, weight in flatten(weights).items() if weight.role in roles)


def mirrored_path(path: str, paths: Collection[str]) -> str | None:
    """Returns the longest of `paths` that this one ends with, or None.

    An optimizer keeps copies of the parameter tree inside its state, so the moment at
    "0/mu/params/decoder/decoder_norm/scale" belongs to "params/decoder/decoder_norm/scale".
    """
    keys = path.split("/")
    endings = ("/".join(keys[start:]) for start in range(len(keys)))
    return next((ending for ending in endings if ending in paths), None)


def is_of_model(path: str) -> bool:
    """Returns whether a path starts at the root of a model's tree, and not at that of a state."""
    return path.startswith((f"{_DECODER}/", "token_embedder/"))


def adapter_of(path: str, leaves: Leaves) -> tuple[Any, Any] | None:
    """Returns LoRA's two matrices for the leaf at a path, if that is a kernel which has them.

    Those of experts have an axis of experts first, as their kernel has.
    """
    stem = path.removesuffix("kernel") if path.endswith("/kernel") else f"{path}_"
    if f"{stem}lora_a" not in leaves:
        return None
    return leaves[f"{stem}lora_a"], leaves[f"{stem}lora_b"]


@dataclasses.dataclass(frozen=True, eq=False)
class Stack:
    """The blocks at one position of a group's cycle: one for each repeat of the cycle.

    They have the same config, so a scanned model stacks their weights along a layer axis.

    Attributes:
      block: the config of each of them.
      path: of their weights in a scanned model.
      layers: each one's number in the whole model.
      layer_paths: each one's path when they are not scanned.
      is_stacked: false for a single block that a scanned model, too, keeps as it is.
    """

    block: BlockConfig
    path: str
    layers: tuple[int, ...]
    layer_paths: tuple[str, ...]
    is_stacked: bool

    def params_at(self, params: Tree, path: str) -> Tree:
        """Returns the block's parameters at one of those paths, where others may lie too."""
        names = self.block.names
        return {name: x for name, x in subtree(params, path).items() if name in names}

    def stacked_params(self, params: Tree, scanned: bool) -> Tree:
        """Returns the parameters of all its blocks. If the model is not scanned, that is a copy."""
        if scanned:
            return self.params_at(params, self.path)
        layers = [self.params_at(params, path) for path in self.layer_paths]
        return jax.tree.map(lambda *each: jnp.stack(each, LAYER_AXIS), *layers)


class Location(NamedTuple):
    """The parsed path of a block's weight: which blocks it belongs to, and its name inside them.

    Attributes:
      prefix: what comes before the model's own path, such as "opt_state/0/mu/params/".
      stack: the blocks that it is one of.
      repeat: which of them; None if it holds them all, stacked.
      name: its path inside the block, such as "mlp/wo/kernel".
      is_scanned: the path is one of a scanned model.
    """

    prefix: str
    stack: Stack
    repeat: int | None
    name: str
    is_scanned: bool

    @property
    def layers(self) -> tuple[int, ...]:
        """The numbers of the layers whose weights it holds."""
        return self.stack.layers if self.repeat is None else (self.stack.layers[self.repeat],)

    @property
    def scanned_path(self) -> str:
        """Its path in a scanned model."""
        return f"{self.prefix}{self.stack.path}/{self.name}"

    @property
    def unscanned_paths(self) -> list[str]:
        """The path of this weight in each block of the stack, in a model that is not scanned."""
        return [f"{self.prefix}{path}/{self.name}" for path in self.stack.layer_paths]


class Stacking:
    """Where a model's blocks lie in the parameter tree, scanned or not.

    Attributes:
      groups: for each group, a `Stack` for each block of its cycle.
      stacks: all of those, in order.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = list(_stacks_by_group(groups))
        self.stacks = [stack for stacks in self.groups for stack in stacks]
        self._blocks: dict[str, list[Location]] = {}  # What lies at each path.
        for stack in self.stacks:
            places = [(stack.path, None if stack.is_stacked else 0, True)]
            places += [(path, repeat, False) for repeat, path in enumerate(stack.layer_paths)]
            for path, repeat, is_scanned in places:
                neighbours = self._blocks.setdefault(path, [])
                if any(at.stack.block.names & stack.block.names for at in neighbours):
                    raise ValueError(f"two blocks lie at {path}; groups need distinct names")
                neighbours.append(Location("", stack, repeat, "", is_scanned))
        self._top_keys = {path.split("/")[1] for path in self._blocks}

    def locate(self, path: str) -> Location | None:
        """Returns the block's weight that a path names, or None for a path outside the blocks."""
        prefix, decoder, rest = path.partition(f"{_DECODER}/")
        keys = rest.split("/")
        for depth in 1, 2:
            if blocks := self._blocks.get(decoder + "/".join(keys[:depth])):
                inside = keys[depth:]
                owners = (at for at in blocks if at.stack.block.names.intersection(inside[:1]))
                return next(owners, blocks[0])._replace(prefix=prefix, name="/".join(inside))
        return None

    def is_scanned(self, paths: Iterable[str]) -> bool:
        """Returns whether the tree with these paths is that of a scanned model."""
        return any(at and at.is_scanned for at in map(self.locate, paths))

    def without_blocks(self, params: Tree) -> Tree:
        """Returns the parameters of the embeddings, the final norm and the head."""
        outer = {key: x for key, x in params[_DECODER].items() if key not in self._top_keys}
        return params | {_DECODER: outer}

    def block_params(self, params: Tree, layer: int) -> Tree:
        """Returns one layer's parameters, whether or not `params` is scanned."""
        stack = next(stack for stack in self.stacks if layer in stack.layers)
        repeat = stack.layers.index(layer)
        try:
            return stack.params_at(params, stack.layer_paths[repeat])
        except KeyError:
            own = stack.params_at(params, stack.path)
            return jax.tree.map(lambda x: _take_layer(x, repeat), own) if stack.is_stacked else own

    def restack_abstract(self, leaves: Leaves, scanned: bool) -> Leaves:
        """Returns the shapes and shardings that these leaves have when scanned, or when not."""
        result: Leaves = {}
        for path, leaf in leaves.items():
            at = self.locate(path)
            if at is None or scanned == at.is_scanned:
                result[path] = leaf
                continue
            if not at.stack.is_stacked:
                result[at.scanned_path if scanned else at.unscanned_paths[0]] = leaf
                continue
            shape, spec = leaf.shape, tuple(leaf.sharding.spec)
            if scanned:
                paths = [at.scanned_path]
                shape = with_layer_axis(shape, len(at.stack.layers))
                spec = with_layer_axis(spec, None)
            else:
                paths = at.unscanned_paths
                # A pipeline's stages share each layer, or they would each have the whole model.
                of_layers = shares.mesh_axes_of(leaf.sharding.spec, len(shape))[LAYER_AXIS]
                shape, spec = without_layer_axis(shape), without_layer_axis(spec)
                if of_layers:
                    spec = tuple(shares.split_further(shape, PartitionSpec(*spec), of_layers))
            sharding = NamedSharding(leaf.sharding.mesh, PartitionSpec(*spec))
            like = jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)
            result |= dict.fromkeys(paths, like)
        return result

    def restack(self, arrays: Leaves, wanted: Leaves) -> Leaves:
        """Returns the arrays with the stacking and the shardings of the abstract leaves `wanted`.

        It empties `arrays` as it goes, so that only one weight at a time exists twice.
        """
        layers_taken = collections.Counter[str]()
        result = {}
        for path, like in wanted.items():
            at = self.locate(path)
            if at is None or path in arrays:
                array = arrays.pop(path)
            elif not at.stack.is_stacked:
                array = arrays.pop(at.unscanned_paths[0] if at.is_scanned else at.scanned_path)
            elif at.repeat is None:
                array = jnp.stack([arrays.pop(x) for x in at.unscanned_paths], LAYER_AXIS)
            else:
                array = _take_layer(arrays[at.scanned_path], at.repeat)
                layers_taken[at.scanned_path] += 1
                if layers_taken[at.scanned_path] == len(at.stack.layers):
                    del arrays[at.scanned_path]
            result[path] = jax.device_put(array, like.sharding)
        return result


def _stacks_by_group(groups: Sequence[Group]) -> Iterator[list[Stack]]:
    first_layer, numbers_taken = 0, collections.Counter[str]()
    for group in groups:
        path, name = f"{_DECODER}/{group.name}", group.unscanned_name or group.name
        places = 1 if group.is_one_layer else len(group.cycle)  # That a repeat takes in the tree.
        first, end = numbers_taken[name], numbers_taken[name] + places * group.repeats
        is_flat = places == 1 and group.is_stacked and not group.block_name
        yield [
            Stack(
                block,
                path if is_flat else f"{path}/{group.block_name or 'layers'}_{j}",
                tuple(range(first_layer + j, first_layer + group.layers, len(group.cycle))),
                tuple(f"{_DECODER}/{name}_{i}" for i in range(first + j % places, end, places)),
                group.is_stacked,
            )
            for j, block in enumerate(group.cycle)
        ]
        first_layer, numbers_taken[name] = first_layer + group.layers, end


def _take_layer(stacked: jax.Array, index: int) -> jax.Array:
    # A dynamic index compiles once for all layers.
    return jax.lax.dynamic_index_in_dim(stacked, index, LAYER_AXIS, keepdims=False)
