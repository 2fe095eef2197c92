"""`maxtext check`: validates a job's arguments without running it, or loading JAX."""

from collections.abc import Sequence

from maxtext.cli import commands, options
from maxtext.cli.examine import examine
from maxtext.errors import UserError

_HELP = """\
usage: maxtext check [JOB] [CONFIG.yml] [key=value ...]

Says whether a job would take these arguments, and lists every obstacle with the nearest way round.
JOB is train (the default), sft, distill, dpo, rl or plan. The status is 0 if so, and else 2.

It applies the rules of a real run, and reads no file but the config. So it cannot tell whether the
data and weights exist, or whether the mesh suits the devices; `maxtext plan` says what fits.

Example:
  maxtext check model_name=llama3.1-8b dataset_type=synthetic run_name=first megablox=False"""


def main(arguments: Sequence[str]) -> None:
    """Prints what would be unused. Raises UserError, with every obstacle, if there is one."""
    if options.asks_for_help(arguments):
        print(_HELP)
        return
    rows, job = commands.with_config(), "train"
    if arguments and arguments[0] in (*commands.trainers(), "plan"):
        job, *arguments = arguments
    verdict = examine(rows[job], arguments, reads_stored=False)
    for line in verdict.unused_lines():
        print(line)
    for doubt in verdict.doubts:
        source = "custom_job brings" if "custom_job" in doubt else "the weights bring"
        print(f"Unless {source} another architecture: {doubt}")
    if verdict.obstacles:
        _refuse(job, verdict.obstacles)
    print(f"`maxtext {job}` takes these keys. Its files and devices were not looked at.")


def _refuse(job: str, obstacles: list[str]) -> None:
    count = "1 obstacle" if len(obstacles) == 1 else f"{len(obstacles)} obstacles"
    listed = "".join(f"\n- {obstacle}" for obstacle in obstacles)
    raise UserError(f"`maxtext {job}` would be refused, for {count}:{listed}")
