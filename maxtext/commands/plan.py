"""`maxtext plan`: compiles a job's real step. No weight is allocated, and no batch is read."""

import logging
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from maxtext.commands import footprint, slow_links
from maxtext.commands.footprint import Footprint
from maxtext.configs import schema
from maxtext.configs.schema import Config
from maxtext.errors import RunError
from maxtext.io import storage
from maxtext.jobs.builders import batches, devices, training
from maxtext.jobs.builders.model import describe_mesh, remat_policy
from maxtext.jobs.definition import Invocation
from maxtext.jobs.run_config import recorded_keys
from maxtext.jobs.setup import Setup
from maxtext.models import remat
from maxtext.runtime import ahead_of_time, compiler_options, hardware, step_file

_CHANGES_SHOWN = 4
_ASSUMED_MFU = 0.4
# A plan and its run may differ in these, which never explain why their programs do.
_AROUND_THE_STEP = {
    *("run_name", "base_output_directory", "jax_cache_dir", "compiled_trainstep_file"),
    *("compile_topology", "compile_topology_num_slices"),
    *schema.Checkpoints.model_fields,
    *schema.Evaluation.model_fields,
    *schema.Reporting.model_fields,
}
log = logging.getLogger(__name__)


def plan(invocation: Invocation) -> None:
    """Prints what a step takes of each device, and what to change if it does not fit.

    With compiled_trainstep_file, it also stores the step for a run.
    """
    config = invocation.config
    path = config.compiled_trainstep_file and storage.absolute(config.compiled_trainstep_file)
    if path:
        step_file.require_writable(path)
    # The steps would follow from the data. They cost no memory, but the schedule is in the program.
    elif training.given_steps(config) < 0:
        config = config.model_copy(update={"steps": 1000})
    with devices.on_mesh(config, compile_only=True) as mesh:
        options = compiler_options.accepted(config.compile_xla_flags, mesh)
        invocation.job.choose_sizes(setup := Setup(config))
        job = invocation.job.make_job(setup, mesh)
        state, frozen, chips = job.abstract_state(), job.abstract_frozen(), list(mesh.devices.flat)
        log.info("Compiling the step")
        weights, limit = (state["params"], frozen), hardware.memory_limit(chips)
        keys = _keys_of_the_step(setup.config) | {"steps": job.step.steps}
        step = ahead_of_time.Step(lambda: job.lower(state), options, mesh, keys)
        measured = footprint.measure(
            lambda: _compile(step, path), weights, state["opt_state"], limit
        )
    if config.optimizer_memory_host_offload and chips[0].platform == "gpu" and not measured.host:
        log.warning(
            "This plan leaves out optimizer_memory_host_offload, as JAX gives the GPUs of a "
            "compile_topology no host memory. A run will need less of each device than it says"
        )
    print(f"{mesh.size} x {chips[0].device_kind}; mesh: {describe_mesh(mesh)}")
    print(footprint.describe(measured))
    for name, params in frozen.items():
        print(f"The {name} has {footprint.size(footprint.held(params))} of those weights")
    at_most = "" if job.loader.has_one_shape else "up to "
    print(f"A step\n  {job.loader.batch_rows:,} rows of {at_most}{job.loader.length:,} tokens")
    print(f"  {job.tflops:,.2f} TFLOP, {job.tflops / mesh.size:,.2f} on each device")
    if peak := hardware.peak_tflops(chips[0]):
        seconds = job.tflops / mesh.size / peak / _ASSUMED_MFU
        print(f"  {seconds:.3g} s if it reaches {_ASSUMED_MFU:.0%} MFU")
    for line in slow_links.describe(job, state, measured):
        print(line)
    if not measured.fits:
        print("To make it fit, try first")
        smaller = invocation.job.smaller_microbatch(setup.config)
        for change in list(_changes(setup.config, mesh, measured, smaller))[:_CHANGES_SHOWN]:
            print(f"  {change}")
    if path and measured.refused:
        raise RunError(f"{path} was not written, as the compiler refused a step that does not fit")


def _keys_of_the_step(c: Config) -> dict[str, Any]:
    return {key: value for key, value in recorded_keys(c).items() if key not in _AROUND_THE_STEP}


def _compile(step: ahead_of_time.Step, path: str) -> jax.stages.Compiled:
    if path:
        return ahead_of_time.compile_into(path, step)
    return step.lower().compile(dict(step.options))


def _changes(c: Config, mesh: Mesh, f: Footprint, smaller_microbatch: str) -> Iterator[str]:
    """Yields the changes that save memory and leave the run's results alone, the cheapest first."""
    assert f.limit
    if mesh.devices.flat[0].platform == "gpu" and f.total < 0.95 * f.limit / hardware.gpu_share():
        yield "the variable XLA_PYTHON_CLIENT_MEM_FRACTION=0.95, to let JAX use more of each GPU"
    within, across = devices.within_and_across(c, mesh, "data")
    if within > 1:
        yield "ici_data_parallelism=1 ici_fsdp_parallelism=-1, to shard the weights"
    if across > 1:
        yield _sharding_across_slices(c, f, across)
    if f.weights + f.optimizer < f.limit:
        if not (policy := remat_policy(c)) or policy.on_device - {remat.CONTEXT}:
            yield "remat_policy=full"
        if c.attention == "dot_product":
            yield "attention=autoselected"
        if smaller_microbatch:
            yield smaller_microbatch
    if not c.optimizer_memory_host_offload and f.optimizer > f.total / 10:
        yield f"optimizer_memory_host_offload=True, for up to {footprint.size(f.optimizer)}"
    if f.activations > f.total / 2 and c.per_device_batch_size <= 1 < mesh.shape["fsdp"]:
        halves = batches.split_microbatch(c, 2)
        yield f"ici_context_parallelism={2 * mesh.shape['context']} {halves}"
    yield (
        f"more devices: {2 * mesh.size}, with twice the fsdp shards, would halve the weights and "
        "the optimizer on each"
    )


def _sharding_across_slices(c: Config, f: Footprint, copies: int) -> str:
    """Returns the keys that shard the weights over the fewest slices that should be enough."""
    assert f.limit
    gradients = min(f.weights, f.optimizer // 2, f.activations)
    shardable, rest = f.weights + f.optimizer + gradients, f.activations - gradients
    enough = (n for n in range(2, copies) if copies % n == 0 and shardable / n + rest < f.limit)
    parts = next(enough, copies)
    shards = parts * c.dcn_fsdp_parallelism if c.dcn_fsdp_parallelism > 0 else "-1"
    keys = f"dcn_data_parallelism={copies // parts} " if c.dcn_data_parallelism > 0 else ""
    return (
        f"{keys}dcn_fsdp_parallelism={shards}, as each GPU host or TPU slice now has its own copy "
        "of the weights"
    )
