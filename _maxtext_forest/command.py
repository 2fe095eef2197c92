"""The installed `maxtext` command."""

from _maxtext_forest.clash import require_own_package


def run() -> None:
    require_own_package()
    from maxtext.cli import main

    main.run()
