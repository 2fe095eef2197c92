"""The flags that we give XLA and libtpu: to overlap collectives with compute, and for determinism.

A flag that the compiler does not know aborts the process, and names come and go between releases.
So a child process first compiles a small program with them, for a device that it does not open.
"""

import logging
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from maxtext import _compat
from maxtext.errors import UserError, describe
from maxtext.runtime import accelerators, cluster, hardware
from maxtext.runtime.compiler_options import DETERMINISTIC
from maxtext.runtime.connection import listed
from maxtext.runtime.topology import parse as parse_topology

# One setting in each of its spellings. The first that the compiler knows is used.
Setting = Sequence[str]

_COMBINED_BYTES = 128 * 2**20
_GPU_OVERLAP: list[Setting] = [
    ["--xla_gpu_enable_latency_hiding_scheduler=true"],
    ["--xla_gpu_enable_highest_priority_async_stream=true"],
    *(
        [f"--xla_gpu_pipeline_{collective}=on", f"--xla_gpu_enable_pipelined_{collective}=true"]
        for collective in ("all_gather", "reduce_scatter", "all_reduce")
    ),
    [
        "--xla_gpu_enable_while_loop_double_buffering=true",
        "--xla_gpu_enable_while_loop_unrolling=WHILE_LOOP_UNROLLING_DOUBLE_BUFFER",
    ],
    *(
        [f"--xla_gpu_{collective}_combine_threshold_bytes={_COMBINED_BYTES}"]
        for collective in ("all_gather", "reduce_scatter", "all_reduce")
    ),
    ["--xla_gpu_enable_all_gather_combine_by_dim=false"],
    ["--xla_gpu_enable_reduce_scatter_combine_by_dim=false"],
]
_GPU_DETERMINISM: list[Setting] = [[f"--{name}={x}"] for name, x in DETERMINISTIC.items()]

_ASYNC_GATHERS = (
    "--xla_enable_async_all_gather=true",
    "--xla_tpu_overlap_compute_collective_tc=true",
)
_FUSED_GATHERS = (
    "--xla_tpu_enable_async_collective_fusion=true",
    "--xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
    "--xla_tpu_enable_async_collective_fusion_multiple_steps=true",
)
_ACROSS_SLICES = (
    "--xla_tpu_enable_data_parallel_all_reduce_opt=true",
    "--xla_tpu_data_parallel_opt_different_sized_ops=true",
)
_TPU_OVERLAP = {
    "v4": _ASYNC_GATHERS[:1],
    "v5e": (*_ASYNC_GATHERS, *_FUSED_GATHERS, *_ACROSS_SLICES),
    "v5p": (  # Newer releases of libtpu refuse the fused gathers on this chip.
        *_ASYNC_GATHERS,
        *_ACROSS_SLICES,
        "--xla_tpu_enable_ag_backward_pipelining=true",
        "--xla_tpu_megacore_fusion_allow_ags=false",
        "--xla_enable_async_collective_permute=true",
    ),
    "v6e": (
        *_ASYNC_GATHERS,
        *_FUSED_GATHERS,
        *_ACROSS_SLICES,
        "--xla_tpu_scoped_vmem_limit_kib=98304",
        "--xla_tpu_use_minor_sharding_for_major_trivial_input=true",
        "--xla_tpu_relayout_group_size_threshold_for_reduce_scatter=1",
        "--xla_tpu_assign_all_reduce_scatter_layout=true",
    ),
}
_TRIAL = "-m", "maxtext.runtime.flag_trial"
_TRIAL_SECONDS = 300
log = logging.getLogger(__name__)


def set_defaults(*, deterministic: bool = False, topology: str = "") -> list[str]:
    """Adds our flags to XLA_FLAGS or LIBTPU_INIT_ARGS in `os.environ`, logs them, and returns them.

    They are for this machine's accelerator, or for a `topology` such as h100-8. A CPU gets none.
    A flag that the variable already has keeps its value, so a child process adds nothing.
    Call it before JAX starts its backend: it does not start that, and does nothing afterwards.

    Raises:
      UserError: if a GPU is to be `deterministic`, and the user's flags or XLA do not allow it.
    """
    family = parse_topology(topology).family if topology else _family_here()
    if _compat.has_started_backend() or family not in ("h100", *_TPU_OVERLAP):
        return []
    if not hardware.has_compiler(family):  # Whatever needs it says so.
        return []
    if family == "h100":
        variable, required = "XLA_FLAGS", _GPU_DETERMINISM if deterministic else []
        wanted = [*_GPU_OVERLAP, *required]
    else:
        variable, required = "LIBTPU_INIT_ARGS", []
        wanted = [[flag] for flag in _TPU_OVERLAP[family]]
    users = _users_flags(variable)
    given = dict(re.findall(r"(?<!\S)--?(\w+)=?(\S*)", users))
    missing = [flags for flags in wanted if not any(_is_given(flag, given) for flag in flags)]
    added = _accepted(missing, variable, family)
    for flag, *_ in required:
        _require(flag, given, added)
    if added:
        os.environ[variable] = " ".join([*added, users]).strip()
        log.info("Added to %s: %s", variable, " ".join(added))
    return added


def check_started_backend(deterministic: bool) -> None:
    """Says what is lost if a user's program has started JAX before `set_defaults` could run.

    Raises:
      UserError: if a GPU is to be `deterministic`, and its flags lack that.
    """
    import jax

    if not _compat.has_started_backend() or (platform := jax.default_backend()) == "cpu":
        return
    variable = "XLA_FLAGS" if platform == "gpu" else "LIBTPU_INIT_ARGS"
    given = _users_flags(variable)
    missing = [flag for flag, *_ in _GPU_DETERMINISM if flag not in given]
    if platform == "gpu" and deterministic and missing:
        raise UserError(
            "deterministic=True cannot act, as JAX has already started in this process. Give that "
            f"key before anything else uses JAX, or add {' '.join(missing)} to XLA_FLAGS"
        )
    if jax.device_count() > 1 and not given:
        log.warning(
            "JAX has already started, so the compiler flags that overlap communication with "
            "compute were not added. Start the job before anything else uses JAX"
        )


def require_same_everywhere(added: list[str]) -> None:
    """Raises UserError unless every process has added the same flags. All must call it.

    Others would compile another order of collectives, and the job would hang.
    """
    if others := cluster.others_that_differ(added):
        raise UserError(
            f"{listed(others)} added other compiler flags than process 0. Give every host the same "
            "XLA_FLAGS or LIBTPU_INIT_ARGS, and the same plugin for JAX"
        )


def _family_here() -> str:
    """Returns the kind of TPU that JAX will use, or h100 for any NVIDIA GPU, or nothing."""
    import jax

    found, asked = accelerators.visible(), (jax.config.jax_platforms or "").partition(",")[0]
    if found.gpus and asked in ("", "cuda", "gpu"):
        return "h100"
    return found.tpu_kind if asked in ("", "tpu") else ""


def _users_flags(variable: str) -> str:
    text = os.environ.get(variable, "").strip()
    if variable != "XLA_FLAGS" or not text or text.startswith("-"):
        return text
    try:  # XLA takes anything else for the name of a file of flags.
        return Path(text).read_text().strip()
    except OSError as error:
        raise UserError(f"XLA_FLAGS holds no flags, nor their file: {describe(error)}") from None


def _name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0]


def _is_given(flag: str, given: dict[str, str]) -> bool:
    return _name(flag) in given or f"no{_name(flag)}" in given


def _require(flag: str, given: dict[str, str], added: list[str]) -> None:
    value = given.get(_name(flag))
    if value is None and flag not in added:
        raise UserError(f"deterministic=True needs {flag}, which the installed XLA did not take")
    wanted = flag.partition("=")[2]
    spellings = wanted, *{"true": ("1", ""), "false": ("0",)}.get(wanted, ())
    if value is not None and value.lower() not in spellings:
        raise UserError(
            f"deterministic=True needs {flag}, but XLA_FLAGS gives it {value}; remove one of them"
        )


def _accepted(settings: list[Setting], variable: str, family: str) -> list[str]:
    """Returns each setting in the first spelling that the compiler takes, if it takes any."""
    while flags := [spellings[0] for spellings in settings if spellings]:
        if (complaint := _try(flags, variable, family)) is None:
            break
        # XLA says "Unknown flags in XLA_FLAGS: --a=1", and libtpu "Unknown command line flag 'a'".
        lines = re.findall(r"(?:Unknown|Illegal value|Couldn't interpret).*", complaint)
        named = set(re.findall(r"\w+", " ".join(re.sub("Did you mean.*", "", x) for x in lines)))
        if not (refused := [flag for flag in flags if _name(flag) in named]):
            cause = complaint.strip().rpartition("\n")[2][:300]
            log.warning("No flags are added to %s, as a trial of them failed: %s", variable, cause)
            return []
        if lost := [flag for flag in refused if [flag] in settings]:  # It has no other spelling.
            log.info("The installed compiler does not take %s", " ".join(lost))
        settings = [[flag for flag in spellings if flag not in refused] for spellings in settings]
    return flags


def _try(flags: list[str], variable: str, family: str) -> str | None:
    """Compiles with the flags in a child process. Returns what it printed, if that failed."""
    environment = os.environ | {
        variable: " ".join(flags),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    try:
        child = subprocess.run(
            [sys.executable, "-P", *_TRIAL, family],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it did not end in {_TRIAL_SECONDS} s"
    return (child.stderr or f"its status was {child.returncode}") if child.returncode else None
