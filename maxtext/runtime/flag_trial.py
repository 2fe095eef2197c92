"""A small program that `xla_flags` runs in a child process, to see if XLA accepts some flags.

It compiles one all-gather for compile-only devices. That makes both jaxlib and the accelerator's
plugin parse the flags, as each has its own copy of XLA.
"""

import os
import sys

import jax

from maxtext.runtime import hardware

# These would make libtpu take the trial for a host of the real job.
_OF_THE_REAL_JOB = "MEGASCALE_", "TPU_WORKER_", "TPU_PROCESS_", "TPU_TOPOLOGY", "TPU_HOST_BOUNDS"


def main(family: str) -> None:
    """Compiles the program for eight devices of a family such as v6e or h100."""
    for name in [name for name in os.environ if name.startswith(_OF_THE_REAL_JOB)]:
        del os.environ[name]
    mesh = jax.sharding.Mesh(hardware.compile_only_devices(f"{family}-8", 1), "all")
    sharded, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("all"), jax.P()))
    gather = jax.jit(lambda x: x, in_shardings=sharded, out_shardings=whole)
    gather.lower(jax.ShapeDtypeStruct((1024, 128), "float32")).compile()


if __name__ == "__main__":
    main(sys.argv[1])
