"""usage: maxtext doctor [option=value ...]

Qualifies this machine in a few minutes. Under a launcher, it qualifies all the job's machines.

  checks=                   Only some of matmul, collectives, attention, experts, training and mfu,
                            as in checks=matmul,mfu. The devices and versions are always listed.
  hardware=                 Require cpu, gpu or tpu. Empty takes the best there is.
  timeout_seconds=180       For one check. One that takes longer is reported as hung.
  base_output_directory=    Where a checkpoint is tried, locally or in a bucket; it is removed
                            again. Empty means the temporary folder, or else the current one.
  output_file=doctor.json   The results, without secrets, for a bug report.
  skip_jax_distributed_system=False    True checks this machine alone, whatever has launched it.

The status is 1 if a result is wrong, or a check has failed or hung. Low speed is only reported.

Example:
  maxtext doctor checks=matmul
"""

from collections.abc import Sequence

from maxtext.cli import options
from maxtext.commands.doctor import suite
from maxtext.errors import UserError, shorten
from maxtext.io import storage
from maxtext.reporting import console

_MAX_SECONDS = 86_400
_DEFAULTS = {
    "checks": "",
    "hardware": "",
    "timeout_seconds": "180",
    "base_output_directory": "",
    "output_file": "doctor.json",
    "skip_jax_distributed_system": "False",
}


def main(arguments: Sequence[str]) -> None:
    """Runs the command."""
    if options.asks_for_help(arguments):
        print(__doc__)
        return
    given, others = options.split(arguments, _DEFAULTS)
    if others:
        name = shorten(others[0].partition("=")[0])  # Its value may be a secret.
        raise UserError(f"`maxtext doctor` does not take {name}; give {', '.join(_DEFAULTS)}")
    checks = [name for name in given["checks"].lower().split(",") if name] or list(suite.CHECKS)
    if unknown := [name for name in checks if name not in suite.CHECKS]:
        raise UserError(f"checks: {shorten(unknown[0])} is not one of {', '.join(suite.CHECKS)}")
    if given["hardware"] not in ("", "cpu", "gpu", "tpu"):
        raise UserError(f"hardware={shorten(given['hardware'])} is not cpu, gpu or tpu")
    if not given["output_file"] or storage.is_folder(storage.absolute(given["output_file"])):
        raise UserError(f"output_file={shorten(given['output_file'])} must name a file")
    if (alone := given["skip_jax_distributed_system"].lower()) not in ("true", "false"):
        raise UserError(f"skip_jax_distributed_system={shorten(alone)} is not True or False")
    if (timeout := options.seconds("timeout_seconds", given["timeout_seconds"])) > _MAX_SECONDS:
        raise UserError(f"timeout_seconds can be at most {_MAX_SECONDS}, which is a day")
    console.start_logging(is_leader=True)
    root = given["base_output_directory"]
    config = suite.DoctorConfig(
        checks,
        given["hardware"],
        timeout,
        base_output_directory=root and storage.absolute(root),
        output_file=storage.absolute(given["output_file"]),
        alone=alone == "true",
    )
    suite.run(config)
