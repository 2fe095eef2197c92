"""Compiles a job's real step ahead of time. No weight is allocated, and no data is read."""

import logging
from collections.abc import Iterator

from jax.sharding import Mesh

from maxtext.configs import training
from maxtext.configs.schema import Config
from maxtext.reporting import footprint
from maxtext.reporting.footprint import Footprint
from maxtext.runtime import hardware
from maxtext.trainers import devices
from maxtext.trainers.job import MakeJob

_CHANGES_SHOWN = 4
log = logging.getLogger(__name__)


def plan(config: Config, make_job: MakeJob) -> None:
    with devices.on_mesh(config, may_be_absent=True) as mesh:
        job = make_job(config, mesh)
        if training.total_steps(config) < 0:  # They would follow from the data, and cost nothing.
            job = job.with_steps(1000)
        devices.check_sharding(config, job.model.abstract_params(mesh), mesh)
        state, chips = job.abstract_state(), list(mesh.devices.flat)
        log.info("Compiling the step")
        weights, limit = (state["params"], job.abstract_frozen()), hardware.memory_limit(chips)
        measured = footprint.measure(job.lower(state), weights, state["opt_state"], limit)
        rows, length, tflops = job.batch_size, config.max_target_length, job.tflops
    axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    print(f"{mesh.size} x {chips[0].device_kind}; mesh: {axes}")
    print(footprint.describe(measured))
    if job.teacher:
        print(f"The teacher has {footprint.size(footprint.held(weights[1]))} of those weights")
    print(f"A step\n  {rows:,} rows of {length:,} tokens")
    print(f"  {tflops:,.2f} TFLOP, {tflops / mesh.size:,.2f} on each device")
    if peak := hardware.peak_tflops(chips[0]):
        print(f"  {tflops / mesh.size / peak / 0.4:.3g} s if it reaches 40% MFU")
    if not measured.fits:
        print("To make it fit, try first")
        for change in list(_changes(config, mesh, measured))[:_CHANGES_SHOWN]:
            print(f"  {change}")


def _changes(c: Config, mesh: Mesh, f: Footprint) -> Iterator[str]:
    """Those that leave the run's results alone, the cheapest first."""
    assert f.limit
    if mesh.devices.flat[0].platform == "gpu" and f.total < 0.95 * f.limit / hardware.gpu_share():
        yield "the variable XLA_PYTHON_CLIENT_MEM_FRACTION=0.95, to let JAX use more of each GPU"
    if mesh.shape["data"] > 1:
        yield "ici_data_parallelism=1 dcn_data_parallelism=1, with fsdp at -1, to shard the weights"
    if f.weights + f.optimizer < f.limit:
        if c.remat_policy != "full":
            yield "remat_policy=full"
        if c.attention == "dot_product":
            yield "attention=autoselected"
        rows = int(c.per_device_batch_size)
        if parts := next((n for n in range(2, rows + 1) if rows % n == 0), 0):
            yield _smaller_microbatch(c, parts)
    if not c.optimizer_memory_host_offload and f.optimizer > f.total / 10:
        yield f"optimizer_memory_host_offload=True, for up to {footprint.size(f.optimizer)}"
    if f.activations > f.total / 2 and c.per_device_batch_size <= 1 < mesh.shape["fsdp"]:
        yield f"ici_context_parallelism={2 * mesh.shape['context']} {_smaller_microbatch(c, 2)}"
    yield f"more devices: {2 * mesh.size} would halve the weights and the optimizer on each"


def _smaller_microbatch(c: Config, parts: int) -> str:
    steps = f" gradient_accumulation_steps={parts * c.gradient_accumulation_steps}"
    return f"per_device_batch_size={c.per_device_batch_size / parts:g}" + steps * (
        not c.global_batch_size
    )
