"""NVIDIA GPUs that are not here, as devices to compile for."""

from typing import NamedTuple

import jax
from jax.experimental import topologies


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    shared_kib: int  # The most that one block may have. A multiprocessor has 1 KiB more.


GPUS = {
    "sm_80": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 163),
    "sm_86": Gpu("NVIDIA A10", (8, 6), 99),
    "sm_89": Gpu("NVIDIA L4", (8, 9), 99),
    "sm_90": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 227),
    "sm_100": Gpu("NVIDIA B200", (10, 0), 227),
    "sm_120": Gpu("NVIDIA RTX PRO 6000", (12, 0), 99),
}

# XLA's GpuTargetConfig. The figures that are not filled in only guide its fusions.
_TARGET_CONFIG = """
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  shared_memory_per_block_optin: {per_block} shared_memory_per_core: {per_core}
  shared_memory_per_block: 49152 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 108 fpus_per_core: 128 clock_rate_ghz: 1.4 l2_cache_size: 41943040
  memory_bandwidth: 2000000000000 device_memory_size: 85899345920
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 }}
device_description_str: "{name}"
"""


def mesh(architecture):
    """A mesh of one such GPU."""
    name, (major, minor), shared_kib = GPUS[architecture]
    config = _TARGET_CONFIG.format(
        name=name,
        major=major,
        minor=minor,
        features="ACCELERATED_FEATURES" if major >= 9 else "NONE",
        per_block=shared_kib * 1024,
        per_core=(shared_kib + 1) * 1024,
    )
    topology = topologies.get_topology_desc(
        architecture, "cuda", target_config=config, topology="1x1x1"
    )
    return jax.sharding.Mesh(topology.devices, "one")
