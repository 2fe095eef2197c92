"""The functions of `maxtext/api.py` that run commands from inside a user's program."""
