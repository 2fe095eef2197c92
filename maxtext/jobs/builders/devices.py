"""Starts JAX as the config asks: joins the other processes, and makes the mesh."""

import contextlib
import logging
import sys
import zlib
from collections.abc import Iterator, Sequence

import jax
from jax.sharding import Mesh

from maxtext.configs.rules import compiling
from maxtext.configs.schema import Config
from maxtext.errors import RunError, UserError, refuse, shorten
from maxtext.parallel.mesh import AXES, MeshConfig, make_mesh, split
from maxtext.reporting import console, environment
from maxtext.runtime import cluster, compile_cache, cpu_fallback, hardware, xla_flags

_TO_SAVE_MEMORY = (
    "Lower per_device_batch_size and raise gradient_accumulation_steps, lower max_target_length, "
    "or set remat_policy=full. `maxtext plan`, with a job's arguments, says what takes it"
)
_TO_SHARD_ACROSS_SLICES = (
    "Each GPU host or TPU slice holds all of the weights, unless dcn_fsdp_parallelism shards them. "
)
# The keys that may differ between the hosts of one job.
_OWN_TO_A_HOST = (
    *("data_cache_dir", "jax_cache_dir", "metrics_file", "grain_worker_count", "grain_num_threads"),
    *("jax_distributed_initialization_timeout", "profiler", "log_config", "stream_cache_gb"),
)
log = logging.getLogger(__name__)


@contextlib.contextmanager
def on_mesh(c: Config, compile_only: bool = False, cpu_is_enough: bool = False) -> Iterator[Mesh]:
    """Starts JAX, and yields the job's device mesh, which is the current mesh inside the context.

    With `compile_only`, compile_topology may name devices that this machine does not have. With
    `cpu_is_enough`, it is not an error if JAX falls back from an accelerator to the CPU.
    """
    if not compile_only:
        refuse(compiling.obstacles_to_a_run(c))
    if c.hardware == "cpu" or c.compile_topology:
        jax.config.update("jax_platforms", "cpu")
    flags = xla_flags.set_defaults(deterministic=c.deterministic, topology=c.compile_topology)
    with cpu_fallback.refused(cpu_is_enough):
        connect(c)
    console.set_leader(jax.process_index() == 0)
    devices = jax.devices()
    if c.compile_topology:
        slices = abs(c.compile_topology_num_slices)
        devices = hardware.compile_only_devices(c.compile_topology, slices)
    if c.hardware and not c.hardware.startswith(devices[0].platform):
        raise UserError(
            f"hardware={c.hardware}, but JAX found only {devices[0].platform} devices; "
            "install JAX's plugin for that hardware, or remove the key"
        )
    # Do not cache a program for compile-only devices: this machine could never load it.
    compile_cache.use("" if c.compile_topology else c.jax_cache_dir, devices[0].platform)
    if jax.default_backend() != "cpu":
        xla_flags.require_same_everywhere(flags)
    _choose_partitioner(c.shardy)
    sizes = mesh_config(c, devices)
    mesh = make_mesh(sizes, devices)
    with jax.set_mesh(mesh), jax.default_matmul_precision(c.matmul_precision):
        try:
            yield mesh
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0][:200]
            copies = _TO_SHARD_ACROSS_SLICES if split(sizes, devices)[1]["data"] > 1 else ""
            raise RunError(f"out of memory ({cause}). {copies}{_TO_SAVE_MEMORY}") from None


def mesh_config(c: Config, devices: Sequence[jax.Device]) -> MeshConfig:
    """Returns the sizes that the *_parallelism keys give the mesh's axes."""
    ici, dcn = ({a: getattr(c, f"{kind}_{a}_parallelism") for a in AXES} for kind in ("ici", "dcn"))
    if c.compile_topology and devices[0].platform == "gpu" and c.num_slices < 0:
        # Real GPUs report each host as a slice, but compile-only ones do not, so count the hosts.
        return MeshConfig(ici, dcn, len({device.process_index for device in devices}))
    return MeshConfig(ici, dcn, c.num_slices)


def within_and_across(c: Config, mesh: Mesh, axis: str) -> tuple[int, int]:
    """Returns the size of an axis of the mesh within a slice, and across slices."""
    chips = list(mesh.devices.flat)
    within, across = split(mesh_config(c, chips), chips)
    return within[axis], across[axis]


def connect(c: Config) -> None:
    """Joins the job's other processes, which must have the same keys and versions."""
    facts = environment.versions() | {"python": "{}.{}".format(*sys.version_info)}
    for key, value in c.public().items():
        if key in _OWN_TO_A_HOST:
            continue
        facts[key] = shorten(value)
        if facts[key] != repr(value):  # A digest tells apart values that were cut short.
            facts[key] += f" ({zlib.crc32(ascii(value).encode()):08x})"
    alone = bool(c.skip_jax_distributed_system or c.compile_topology)
    cluster.connect(c.jax_distributed_initialization_timeout, c.stall_timeout_seconds, facts, alone)


def _choose_partitioner(shardy: bool) -> None:
    with contextlib.suppress(AttributeError):
        jax.config.update("jax_use_shardy_partitioner", shardy)
    if shardy:
        return
    # Newer JAX accepts the flag and ignores it, so check the lowered program for Shardy's ops.
    sharding = jax.NamedSharding(Mesh(jax.devices(), "all"), jax.P("all"))
    program = jax.jit(abs, in_shardings=sharding).lower(
        jax.ShapeDtypeStruct([sharding.num_devices], "int32")
    )
    if "sdy." in program.as_text():
        log.warning("shardy=False: JAX %s no longer has GSPMD; using Shardy", jax.__version__)
