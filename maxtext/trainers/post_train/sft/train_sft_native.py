"""`maxtext sft`, at the path of MaxText's trainer without Tunix."""

from maxtext.cli.main import run

if __name__ == "__main__":
    run("sft")
