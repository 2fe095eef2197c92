"""Loads the weights of an export, and chooses a dtype in which rounding does not undo training."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable

from jax.sharding import Mesh

from maxtext.checkpoints.huggingface.write import Exporter
from maxtext.commands.export.rounding import Rounding, Samples, Tensors, measure, samples, to_dtype
from maxtext.configs.schema import Config
from maxtext.jobs.setup import Setup
from maxtext.jobs.start import StartUnknown, recover_start
from maxtext.models import params
from maxtext.models.model import Model
from maxtext.models.weights import Role, Tree

_HALVES = "bfloat16", "float16"
# What an export may lose unasked, as shares of the update. An error that does not point against the
# update is noise, which changes the loss far less.
_MAX_REMOVED, _MAX_ERROR = 0.05, 1 / 3
log = logging.getLogger(__name__)


def usual_dtype(setup: Setup) -> str:
    """Returns the dtype of the Hugging Face model that the weights came from, else weight_dtype."""
    dtype = setup.weights.origin.get("dtype") or setup.config.weight_dtype
    return dtype if dtype in _HALVES else "float32"


def without_rounding(setup: Setup) -> Config:
    """Returns the config that loads the weights as they are stored, whatever weight_dtype says.

    MaxText's checkpoints record no dtype, so there the key decides.
    """
    source, dtype = setup.weights, setup.config.weight_dtype
    if setup.adapter:  # It may be finer than its base.
        dtype = "float32"
    elif "weight_dtype" in source.keys:
        dtype = source.keys["weight_dtype"]
    elif _stays_in_bfloat16(setup):
        dtype = "bfloat16"
    elif source.origin and source.origin.get("dtype") != "bfloat16":
        dtype = "float32"
    return setup.config.model_copy(update={"dtype": "float32", "weight_dtype": dtype})


def _stays_in_bfloat16(setup: Setup) -> bool:
    """Returns whether a model in bfloat16, or quantised from it, is only being written again."""
    c, source = setup.config, setup.weights
    asked = "" if c.export_format == "gguf" else c.export_dtype  # It converts a tensor at a time.
    is_wanted = all(x in (None, "", "bfloat16") for x in (asked, source.origin.get("dtype")))
    return is_wanted and setup.is_all_bfloat16


def load(setup: Setup, exporter: Exporter, mesh: Mesh, usual: str) -> tuple[Tree, str]:
    """Returns the parameters, and the dtype in which to write them. It logs why that dtype."""
    model, asked = exporter.model, setup.config.export_dtype
    has_adapters = bool(model.config.options.lora_rank)
    if setup.config.weight_dtype == "bfloat16" and not has_adapters and asked in ("", "bfloat16"):
        log.info("Exporting in bfloat16, as the weights are")
        return setup.load_parameters(model, mesh), "bfloat16"
    if (asked or usual) == "float32":
        return setup.load_parameters(model, mesh), "float32"

    tensors = functools.partial(exporter.tensors, rounded_only=True)
    values, before, unknown = load_with_start(setup, exporter, mesh, tensors)

    @functools.cache
    def rounding_to(dtype: str) -> Rounding:
        return measure(tensors(values), before, to_dtype(dtype))

    if asked:
        _warn_of_loss(asked, rounding_to(asked), unknown)
    return values, asked or _choose(usual, rounding_to, unknown)


def load_with_start(
    setup: Setup, exporter: Exporter, mesh: Mesh, tensors: Callable[[Tree], Tensors]
) -> tuple[Tree, Samples, str]:
    """Loads the parameters, and samples the weights that their training started from.

    Returns the parameters, the samples of the starting `tensors`, and a reason. The reason is for a
    warning about tensors whose update is not known: it completes "cannot be measured, as ...".
    """
    model = exporter.model
    before, unknown = _before_training(setup, model, mesh, tensors)  # Never both in memory.
    values = setup.load_parameters(model, mesh)
    if model.config.options.lora_rank and not before:
        adapters = params.with_role(model.weights, Role.ADAPTER)
        before = samples(tensors(params.select(values, params.flatten(values).keys() - adapters)))
    return values, before, unknown


def report(dtype: str, rounding: Rounding, unknown: str) -> None:
    """Logs how much of the update survives a dtype that the format has chosen, or warns of it."""
    if rounding.error:  # The update is known. That the format rounds all else too is no news.
        rounding = dataclasses.replace(rounding, changes_others=False)
    if _keeps_the_update(rounding):
        log.info("Exporting in %s, which %s", dtype, _kept(rounding))
    else:
        _warn_of_loss(dtype, rounding, unknown)


def _before_training(
    setup: Setup, model: Model, mesh: Mesh, tensors: Callable[[Tree], Tensors]
) -> tuple[Samples, str]:
    """Returns samples of the starting weights, if any, and the reason of `load_with_start`."""
    c = setup.config
    trains_tables = c.parallel_threads or getattr(c, "lora.train_embeddings")
    if setup.weights.keys.get("lora.enable_lora") and not trains_tables:
        return {}, "they are from before this adapter"  # The checkpoint holds the start.
    try:
        start = recover_start(setup, model, mesh)
    except StartUnknown as cause:
        return {}, str(cause)
    return samples(tensors(start)), "they are from before this run"


def _choose(usual: str, rounding_to: Callable[[str], Rounding], unknown: str) -> str:
    """Returns the narrowest dtype that keeps the update. `usual` is tried first."""
    first = rounding_to(usual)
    if _keeps_the_update(first):
        log.info("Exporting in %s, which %s", usual, _kept(first))
        return usual
    (other,) = set(_HALVES) - {usual}
    second = rounding_to(other)
    choice = other if _keeps_the_update(second) else "float32"
    log.info(
        f"Exporting in {choice}, which {_kept(second) if choice == other else 'loses nothing'}; "
        f"{usual} {_harm(first, unknown)}. Run the model in float32, or in its own dtype: loading "
        f"it in {usual} rounds it too. export_dtype overrides this choice"
    )
    return choice


def _warn_of_loss(dtype: str, rounding: Rounding, unknown: str) -> None:
    """Says how much of the update an export_dtype removes, if any. Writing refuses an overflow."""
    if not (rounding.is_exact or rounding.overflows):
        log.warning(
            f"export_dtype={dtype} {_harm(rounding, unknown)}. export_dtype=float32 loses nothing"
        )


def _keeps_the_update(rounding: Rounding) -> bool:
    is_close = rounding.removed <= _MAX_REMOVED and rounding.error <= _MAX_ERROR
    return is_close and not (rounding.overflows or rounding.changes_others)


def _kept(rounding: Rounding) -> str:
    if rounding.is_exact:
        return "holds the weights exactly"
    return f"keeps {math.floor(100 * (1 - rounding.removed))}% of the update"


def _harm(rounding: Rounding, unknown: str) -> str:
    """Returns what a dtype does, as a phrase. `unknown` says why an update may not be known."""
    if rounding.overflows:
        return "makes weights infinite"
    harms = []
    if rounding.error:
        removed = f"{rounding.removed:.0%}" if rounding.removed >= 0.01 else "under 1%"
        error = f"{rounding.error:.0%} of" if rounding.error < 1 else "at least"
        harms.append(
            f"removes {removed} of the update that training made, with a rounding error of "
            f"{error} its size"
        )
    if rounding.changes_others:
        harms.append(
            "can undo a short fine-tune, by rounding weights whose update cannot be measured, as "
            + unknown
        )
    return ", and ".join(harms)
