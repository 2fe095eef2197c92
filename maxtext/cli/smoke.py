"""usage: maxtext smoke [option=value ...] [key=value ...]

Runs MaxText's 26 smoke cases on this machine's devices, and writes a page of their results.

  api=both                  linen, nnx or both.
  filter=                   Only the cases whose name holds one of these, as in filter=01,int8.
  previous=                 An earlier results.json, to mark changed losses and slower steps.
  timeout_seconds=900       For one case.
  base_output_directory=    A local folder. Each smoke run makes its own in it. Empty means
                            ./maxtext_output.
  output_file=              The page. Empty means index.html in that folder of its own.

Any other key goes to every case, as does an M_<KEY> variable: a model's size, or data and a
tokenizer. The status is 1 if a case has failed.

Example:
  maxtext smoke api=linen filter=07
"""

import os
import time
from collections.abc import Sequence

from maxtext.cli import options
from maxtext.commands.smoke import cases, suite
from maxtext.errors import UserError, shorten
from maxtext.io import storage
from maxtext.reporting import console

_DEFAULTS = {"api": "both", "timeout_seconds": "900"} | dict.fromkeys(
    ["filter", "previous", "base_output_directory", "output_file"], ""
)


def main(arguments: Sequence[str]) -> None:
    """Runs the command."""
    if options.asks_for_help(arguments):
        print(__doc__)
        return
    given, keys = options.split(arguments, _DEFAULTS)
    api = given["api"].lower()
    if api not in ("both", *cases.APIS):
        raise UserError(f"api={shorten(given['api'])} is not linen, nnx or both")
    timeout = options.seconds("timeout_seconds", given["timeout_seconds"])
    root = given["base_output_directory"] or os.environ.get("M_BASE_OUTPUT_DIRECTORY")
    root = storage.absolute(root or "maxtext_output")
    if storage.is_remote(root):
        raise UserError("base_output_directory must be local here; output_file may be in a bucket")
    console.start_logging(is_leader=True)
    folder = f"{root}/smoke_{time.strftime('%Y%m%d_%H%M%S')}_{os.getpid()}"
    page = given["output_file"] and options.page_path(given["output_file"])
    config = suite.SuiteConfig(
        cases=cases.matching(given["filter"]),
        apis=list(cases.APIS) if api == "both" else [api],
        keys=keys,
        folder=folder,
        page=page or f"{folder}/index.html",
        previous=given["previous"],
        timeout_seconds=timeout,
    )
    suite.run(config)
