"""Starts JAX as the config asks, and puts a model on its mesh."""

import contextlib
import logging
import math
import sys
import zlib
from collections.abc import Iterator

import jax
from flax import traverse_util
from jax.sharding import Mesh

from maxtext.configs import training
from maxtext.configs.model import attention_backend, model_config
from maxtext.configs.schema import Config
from maxtext.errors import RunError, UserError, shorten
from maxtext.io import storage
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.parallel import matmul, memory
from maxtext.parallel.mesh import make_mesh
from maxtext.reporting import console, environment
from maxtext.runtime import cluster, hardware
from maxtext_kernels import cpu

_BACKENDS = {
    "cpu": f"cpu (C++ kernel, {cpu.INSTRUCTION_SETS[0]})",
    "gpu": "gpu (Pallas Mosaic GPU)",
    "tpu": "tpu (Pallas TPU)",
    "cudnn": "cudnn",
    "xla": "xla (portable, blockwise)",
    "reference": "dot_product (dense reference)",
}
_TO_SAVE_MEMORY = (
    "Lower per_device_batch_size and raise gradient_accumulation_steps, lower max_target_length, "
    "or set remat_policy=full. `maxtext plan`, with a job's arguments, says what takes it"
)
_OWN_TO_A_HOST = (
    *("data_cache_dir", "jax_cache_dir", "metrics_file", "grain_worker_count", "grain_num_threads"),
    *("jax_distributed_initialization_timeout", "profiler", "log_config"),
)
log = logging.getLogger(__name__)


@contextlib.contextmanager
def on_mesh(config: Config, may_be_absent: bool = False) -> Iterator[Mesh]:
    """Inside, the job's mesh is current. Absent devices can only be compiled for."""
    if config.compile_topology and not may_be_absent:
        raise UserError("compile_topology is for `maxtext plan`; remove it to run here")
    memory.keep_freed_memory()
    if config.hardware == "cpu" or config.compile_topology:
        jax.config.update("jax_platforms", "cpu")
    connect(config)
    console.start_logging(is_leader=jax.process_index() == 0)
    chips = jax.devices()
    if config.compile_topology:
        chips = hardware.compile_only_devices(
            config.compile_topology, abs(config.compile_topology_num_slices)
        )
    if config.hardware and not config.hardware.startswith(chips[0].platform):
        raise UserError(
            f"hardware={config.hardware}, but JAX found only {chips[0].platform} devices; "
            "install JAX's plugin for that hardware, or remove the key"
        )
    cache = config.jax_cache_dir and storage.absolute(config.jax_cache_dir)
    cache = "" if config.compile_topology else cache  # What it holds could not be loaded here.
    jax.config.update("jax_compilation_cache_dir", cache or None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    _choose_partitioner(config.shardy)
    mesh = make_mesh(training.mesh_config(config), chips)
    with jax.set_mesh(mesh), jax.default_matmul_precision(config.matmul_precision):
        try:
            yield mesh
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0][:200]
            raise RunError(f"out of memory ({cause}). {_TO_SAVE_MEMORY}") from None


def connect(config: Config) -> None:
    """Joins the job's other processes, which must have the same keys and versions."""
    alone = bool(config.skip_jax_distributed_system or config.compile_topology)
    facts = environment.versions() | {"python": "{}.{}".format(*sys.version_info)}
    for key, value in config.public().items():
        if key not in _OWN_TO_A_HOST:  # The digest tells values apart that are cut short.
            digest = f" ({zlib.crc32(ascii(value).encode()):08x})" * (len(repr(value)) > 80)
            facts[key] = shorten(value) + digest
    timeout = config.jax_distributed_initialization_timeout
    cluster.connect(timeout, config.stall_timeout_seconds, facts, alone)


def _choose_partitioner(shardy: bool) -> None:
    with contextlib.suppress(AttributeError):
        jax.config.update("jax_use_shardy_partitioner", shardy)
    if shardy:
        return
    # Newer JAX takes the flag and ignores it, so look at what it does.
    sharding = jax.NamedSharding(Mesh(jax.devices(), "all"), jax.P("all"))
    program = jax.jit(abs, in_shardings=sharding).lower(
        jax.ShapeDtypeStruct([sharding.num_devices], "int32")
    )
    if "sdy." in program.as_text():
        log.warning("shardy=False: JAX %s no longer has GSPMD; using Shardy", jax.__version__)


def validated_model(config: Config, mesh: Mesh, one_chain_a_row: bool = False) -> Model:
    model = Model(model_config(config, one_chain_a_row))
    attention, shards = model.config.block.attention, mesh.shape["tensor"]
    if attention.heads % shards:
        raise UserError(
            f"ici_tensor_parallelism and dcn_tensor_parallelism make {shards} shards, which do not "
            f"divide the {attention.heads} query heads; lower them, or change base_num_query_heads"
        )
    return model


def build_model(config: Config, mesh: Mesh, one_chain_a_row: bool = False) -> Model:
    """The job's own model, which the log describes."""
    model = validated_model(config, mesh, one_chain_a_row)
    parameters = model.parameter_count
    backend = attention_backend(config, one_chain_a_row)
    interpreted = backend in ("gpu", "tpu") and mesh.devices.flat[0].platform == "cpu"
    log.info(
        "devices: %d x %s in %d process(es); mesh: %s",
        mesh.size,
        mesh.devices.flat[0].device_kind,
        jax.process_count(),
        ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items()),
    )
    log.info("number parameters: %.3f billion (%s)", parameters / 1e9, f"{parameters:,}")
    log.info(
        "model: %s in Flax %s, %s, %s; attention: %s; dense layers: %s",
        config.decoder_block,
        "Linen" if model.config.linen else "NNX",
        "scanned" if config.scan_layers else "unscanned",
        config.dtype,
        _BACKENDS[backend] + ", interpreted" * interpreted,
        "C++ kernel" if matmul.on_single_cpu() and not config.quantization else "XLA",
    )
    return model


def check_sharding(config: Config, params: Tree, mesh: Mesh) -> None:
    """A dimension that its mesh axis does not divide is left whole, and that may not add up."""
    shards, excess, total = mesh.size // mesh.shape["data"], {}, 0
    for path, leaf in traverse_util.flatten_dict(params, sep="/").items():
        held = leaf.sharding.shard_shape(leaf.shape)
        described = f"{path} {list(leaf.shape)}: {leaf.sharding.spec}, {list(held)} on a device"
        if config.debug_sharding:
            log.info("sharding of %s", described)
        # An adapter is small, and often has no dimension that could be split.
        excess[described] = 0 if "/lora_" in path else math.prod(held) * shards - leaf.size
        total += leaf.size
    if (share := sum(excess.values()) / total) > config.sharding_tolerance:
        raise UserError(
            f"each device would hold {share:.1%} more than its share of the parameters, over "
            f"sharding_tolerance={config.sharding_tolerance}. The worst is "
            f"{max(excess, key=excess.__getitem__)}. Choose sizes that fsdp={mesh.shape['fsdp']}, "
            f"context={mesh.shape['context']} and tensor={mesh.shape['tensor']} divide, "
            "or raise the tolerance"
        )
