"""The module paths at which MaxText's users run its trainers, with `python -m`."""
