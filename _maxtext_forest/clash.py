"""Finds Google's MaxText in this environment."""

import importlib.metadata
import sys


def require_own_package() -> None:
    try:
        version = importlib.metadata.version("maxtext")
    except importlib.metadata.PackageNotFoundError:
        return
    print(
        f"maxtext: error: Google's MaxText {version} is installed in this environment too. Both "
        "use the import name `maxtext`, so their files overwrite each other. Use a new "
        "environment; or run `pip uninstall maxtext maxtext-forest`, and install this project "
        "again from its folder or its wheel",
        file=sys.stderr,
    )
    sys.exit(2)
