"""benchmarks/checks.py names functions in strings, which neither mypy nor a rename follows."""

import pkgutil

import pytest

from benchmarks import checks


@pytest.mark.parametrize("name", [name for names in checks.CHECKS.values() for name in names])
def test_each_timed_function_exists(name):
    assert callable(pkgutil.resolve_name(f"maxtext.{name}"))
