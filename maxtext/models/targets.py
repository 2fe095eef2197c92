"""The matrices that LoRA adapts, and lora.lora_module_path, which chooses them.

A module is a matrix's path inside its block, such as "self_attention/query" or "moe_block/wo". The
blocks of a scan share their arrays, so a module that is adapted in any block has an adapter in all.
Where it is not a target, both of its matrices are zero. Then neither has a gradient, and they stay
zero.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from maxtext.errors import UserError, shorten
from maxtext.models import params
from maxtext.models.config import Target
from maxtext.models.model import Model
from maxtext.models.weights import Role, Weight

_PATHS_SHOWN = 12


class Matrix(NamedTuple):
    """A block's matrix, which may be adapted.

    Attributes:
      name: its path inside the block, such as "mlp/wo/kernel".
      weight: its declaration, in floats.
      block_paths: that of its block in a model that is not scanned, and in one that is.
    """

    name: str
    weight: Weight
    block_paths: tuple[str, str]


def matrices(model: Model) -> dict[Target, Matrix]:
    """Returns every matrix that could be adapted."""
    found = {}
    for path, weight in params.flatten(model.unquantized.weights).items():
        at = model.stacking.locate(path)
        if at and weight.role in (Role.MATRIX, Role.EXPERTS, Role.ROUTER):
            for layer in at.layers:
                own = at.stack.layer_paths[at.stack.layers.index(layer)]
                target = Target(layer, at.name.removesuffix("/kernel"))
                found[target] = Matrix(at.name, weight, (own, at.stack.path))
    return dict(sorted(found.items()))


def adapted(model: Model) -> dict[Target, Matrix]:
    """Returns the matrices that a model with LoRA adapts."""
    every, chosen = matrices(model), model.config.lora_targets
    return {target: every[target] for target in sorted(chosen or _usual(every))}


def matching(model: Model, pattern: str) -> frozenset[Target]:
    """Returns the targets with a path that the pattern matches whole, as MaxText's does.

    Raises:
      UserError: if there are none.
    """
    every, matches = matrices(model), re.compile(pattern).fullmatch
    if not pattern:
        return frozenset(_usual(every))
    if found := [own for own in every if any(map(matches, _spellings(own, every[own])))]:
        return frozenset(found)
    shown = list(dict.fromkeys(f"{x.block_paths[1]}/{own.module}" for own, x in every.items()))
    raise UserError(
        f"lora.lora_module_path={shorten(pattern)} matches no matrix. It must match a whole path, "
        f"as '.*/(query|value)' does; the paths are such as {', '.join(shown[:_PATHS_SHOWN])}"
    )


def pattern_of(model: Model, targets: Collection[Target]) -> str:
    """Returns the lora.lora_module_path that chooses just these targets."""
    every = matrices(model)
    if set(targets) == _usual(every):
        return ""
    modules: dict[str, list[str]] = {}  # By the pattern of their blocks.
    for module in sorted({target.module for target in targets}):
        own = [target for target in every if target.module == module]
        paths = dict.fromkeys(every[x].block_paths[0] for x in own if x in targets)
        blocks = ".*" if all(x in targets for x in own) else f"({'|'.join(paths)})"
        modules.setdefault(blocks, []).append(module)
    return "|".join(f"{blocks}/({'|'.join(names)})" for blocks, names in modules.items())


def _usual(every: Mapping[Target, Matrix]) -> set[Target]:
    """Returns the targets of an empty pattern."""
    return {target for target, matrix in every.items() if matrix.weight.role is not Role.ROUTER}


def _spellings(target: Target, matrix: Matrix) -> Iterator[str]:
    """Yields a matrix's path in each form that a pattern may match, both scanned and unscanned."""
    numbered = "/".join(matrix.block_paths[0].rsplit("_", 1))  # MaxText also has decoder/layers/3.
    return (f"{block}/{target.module}" for block in (*matrix.block_paths, numbered))
