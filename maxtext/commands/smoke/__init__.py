"""MaxText's smoke cases, for `maxtext smoke` and for the tests."""
