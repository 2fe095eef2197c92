"""`maxtext dpo`, at MaxText's module path."""

from maxtext.cli.main import run

if __name__ == "__main__":
    run("dpo")
