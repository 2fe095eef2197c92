"""Divides a LoRA run's weights into those that its checkpoints hold and the frozen base.

A checkpoint leaves the base out to save space. Its record has a `Base` instead, with the path of
those weights and their fingerprint, from which `OrbaxSource.base` finds and verifies them.
"""

from maxtext.checkpoints.record import Base
from maxtext.checkpoints.source import WeightSource
from maxtext.models import params
from maxtext.models.weights import Role, Tree


def own_paths(weights: Tree, has_embeddings: bool) -> frozenset[str]:
    """Returns the paths of the weights that a step can change, which the checkpoints hold."""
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
