"""The installed `maxtext` command."""

import runpy

from _maxtext_forest.clash import require_own_package


def run() -> None:
    """Runs `python -m maxtext`, once it is known that the package of that name is ours."""
    require_own_package()
    runpy.run_module("maxtext")
