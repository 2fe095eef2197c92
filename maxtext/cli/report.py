"""usage: maxtext report RUN [RUN ...] [output_file=report.html]

Writes one HTML file about a run, finished or not, or about several side by side. A RUN is a run's
folder, local or in a bucket, or the name of one in ./maxtext_output.

Example:
  maxtext train demo.yml steps=20 run_name=first
  maxtext report first
"""

from collections.abc import Sequence

from maxtext.cli import options
from maxtext.errors import UserError
from maxtext.reporting.pages.report import write_report


def main(arguments: Sequence[str]) -> None:
    """Runs the command."""
    if options.asks_for_help(arguments):
        print(__doc__)
        return
    given, runs = options.split(arguments, {"output_file": "report.html"})
    if not runs:
        raise UserError("name a run's folder, as in `maxtext report maxtext_output/my_run`")
    write_report(runs, path := options.page_path(given["output_file"]))
    print(path)
