"""Preference tuning, at MaxText's module path."""
