"""Reads a model's weights from a source, and quantises them on the way if the model uses QLoRA.

If the source is a LoRA checkpoint that leaves out its frozen base, that base is read too.
"""

import dataclasses
from collections.abc import Collection

from jax.sharding import Mesh

from maxtext.checkpoints.base_weights import own_paths
from maxtext.checkpoints.finite import require_finite
from maxtext.checkpoints.source import HuggingFaceSource, OrbaxSource, WeightSource
from maxtext.models import params
from maxtext.models.layers.quantized import SCALE
from maxtext.models.model import Model
from maxtext.models.params import Leaves
from maxtext.models.weights import Role


def read(
    source: WeightSource,
    model: Model,
    mesh: Mesh,
    paths: Collection[str],
    has_adapters: bool = False,
) -> Leaves:
    """Returns the arrays at these paths, as the model declares them. Every process must call it.

    Only one layer's matrices exist as floats at a time; or, of a scanned checkpoint, one stack.

    Args:
      source: of the weights.
      model: whose embedding and head need not be the source's, unless `paths` has them.
      mesh: for the arrays.
      paths: with a quantised matrix, its scales too.
      has_adapters: whether the source holds the model's adapters.

    Raises:
      UserError: if the stored weights do not fit, are damaged, or are not finite.
    """
    if not params.with_role(model.weights, Role.EMBEDDING, Role.HEAD).intersection(paths):
        model = with_tables_of(source, model)
    if isinstance(source, OrbaxSource) and source.record and source.record.base:
        own = own_paths(model.weights, source.record.base["has_embeddings"])
        leaves = _read_part(source, model, mesh, own, own.intersection(paths))
        return leaves | _read_base(source, model, mesh, set(paths) - own)
    if source.is_quantized or not model.config.options.weight_qtype:
        return _read_as_stored(source, model, mesh, paths, has_adapters)
    abstract = params.flatten(model.abstract_params(mesh))
    wanted = {path: abstract[path] for path in paths}
    is_scanned = model.config.scan_layers and not isinstance(source, HuggingFaceSource)
    stored = Model(dataclasses.replace(model.config, scan_layers=is_scanned))
    names = model.stacking.restack_abstract(wanted, is_scanned).keys()
    matrices = {name for name in names if name + SCALE in names}
    rest = names - matrices - {name + SCALE for name in matrices}
    leaves = _read_as_stored(source, stored.unquantized, mesh, rest, has_adapters) if rest else {}
    for group in _read_together(stored, matrices, isinstance(source, HuggingFaceSource)):
        floats = _read_as_stored(source, stored.unquantized, mesh, group, has_adapters)
        for path in group:
            leaves |= stored.quantize(path, floats.pop(path), mesh)
    return model.stacking.restack(leaves, wanted)


def with_tables_of(source: WeightSource, model: Model) -> Model:
    """Returns the model with the source's vocabulary, and its tied head if it has one."""
    config = model.config
    tied = config.head.tied or source.keys.get("logits_via_embedding", False)
    head, rows = dataclasses.replace(config.head, tied=tied), source.vocab_size(config.vocab_size)
    return Model(dataclasses.replace(config, vocab_size=rows, head=head))


def _read_base(source: OrbaxSource, model: Model, mesh: Mesh, paths: Collection[str]) -> Leaves:
    """Returns frozen weights that a checkpoint leaves out, rounded as its run had them."""
    if not (paths and (base := source.base)):
        return {}
    dtype, as_trained = source.keys["weight_dtype"], model
    if dtype == "bfloat16" or model.config.options.weight_qtype:
        as_trained = Model(dataclasses.replace(model.config, weight_dtype=dtype))
    leaves = read(base, as_trained, mesh, paths, bool(base.keys.get("lora.enable_lora")))
    abstract = params.flatten(model.abstract_params(mesh))
    return {path: leaves.pop(path).astype(abstract[path].dtype) for path in paths}


def _read_together(model: Model, paths: Collection[str], by_layer: bool) -> list[list[str]]:
    """Groups the matrices by layer; or by stack, which a checkpoint may hold as one array."""
    groups: dict[object, list[str]] = {}
    for path in sorted(paths):
        at = model.stacking.locate(path)
        assert at
        groups.setdefault(at.layers if by_layer else at.scanned_path, []).append(path)
    return list(groups.values())


def _read_as_stored(
    source: WeightSource, model: Model, mesh: Mesh, paths: Collection[str], has_adapters: bool
) -> Leaves:
    stored = set(params.flatten(model.weights))
    if not has_adapters:
        stored -= params.with_role(model.weights, Role.ADAPTER)
    return _read_part(source, model, mesh, stored, paths)


def _read_part(
    source: WeightSource, model: Model, mesh: Mesh, stored: Collection[str], paths: Collection[str]
) -> Leaves:
    """Returns the arrays at `paths`, from a source that holds exactly those at `stored`."""
    if not paths:
        return {}
    loaded = source.read(
        params.select(model.weights, stored),
        params.select(model.abstract_params(mesh), stored),
        model.stacking,
        None if set(stored) == set(paths) else paths,
    )
    if not source.reads_only_finite:
        require_finite(loaded, source.name)
    return params.flatten(loaded)
