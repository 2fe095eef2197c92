"""Chooses the weights that a job trains, by LoRA's keys and trainable_parameters_mask."""

import logging
import re
from collections.abc import Collection

from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.models import params
from maxtext.models.model import Model
from maxtext.models.weights import Role

_PATHS_SHOWN = 16
log = logging.getLogger(__name__)


def trained_paths(c: Config, model: Model, logs: bool = True) -> frozenset[str] | None:
    """Returns the paths of the weights that are trained, or None for all.

    With LoRA, the mask chooses among what LoRA trains, as in MaxText.

    Raises:
      UserError: if one of the mask's patterns would train nothing.
    """
    weights, of_lora = params.flatten(model.weights), _trained_by_lora(c, model)
    if not c.trainable_parameters_mask:
        return of_lora
    candidates, trained = of_lora or frozenset(weights), frozenset[str]()
    for pattern in c.trainable_parameters_mask:
        if not (found := _matching(pattern, candidates)):
            raise UserError(_why_nothing_matches(pattern, candidates, model))
        trained |= found
    if not logs:
        return trained
    count = sum(weights[path].parameter_count for path in trained)
    log.info(
        f"trainable_parameters_mask trains {count:,} of {model.parameter_count:,} parameters "
        f"({count / model.parameter_count:.2%}), in {len(trained)} of {len(weights)} arrays"
    )
    tables = params.with_role(model.weights, Role.EMBEDDING, Role.HEAD)
    if c.parallel_threads and (frozen := tables - trained):
        log.warning(
            f"trainable_parameters_mask freezes {' and '.join(sorted(frozen))}, so the rows of any "
            "tags that parallel_threads adds will not be learnt"
        )
    return trained


def _trained_by_lora(c: Config, model: Model) -> frozenset[str] | None:
    if not model.config.options.lora_rank:
        return None
    # No adapter could teach the model the rows of the new tags.
    if c.parallel_threads or getattr(c, "lora.train_embeddings"):
        return params.with_role(model.weights, Role.ADAPTER, Role.EMBEDDING, Role.HEAD)
    return params.with_role(model.weights, Role.ADAPTER)


def _matching(pattern: str, paths: Collection[str]) -> frozenset[str]:
    """MaxText's paths start with "params/" under Linen, and not under NNX. Both match here."""
    search = re.compile(pattern).search
    return frozenset(path for path in paths if search(path) or search(f"params/{path}"))


def _why_nothing_matches(pattern: str, candidates: Collection[str], model: Model) -> str:
    start = f"trainable_parameters_mask: the pattern '{pattern}' matches"
    if _matching(pattern, params.flatten(model.weights)):
        return (
            f"{start} only weights that LoRA freezes. With LoRA it chooses among the adapters, and "
            "the embedding and the head if lora.train_embeddings=True; remove the pattern, or LoRA"
        )
    places = [at for at in map(model.stacking.locate, candidates) if at]
    if _matching(pattern, [path for at in places for path in at.unscanned_paths]):
        return f"{start} single layers, and a scan stacks them in one array; set scan_layers=False"
    of_later_layers = {path for at in places for path in at.unscanned_paths[1:]}
    shown = sorted(set(candidates) - of_later_layers)[:_PATHS_SHOWN]
    return f"{start} no weight. Correct or remove it; the paths are such as {', '.join(shown)}"
