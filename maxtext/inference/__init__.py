"""Generating tokens from a model. Start at `engine.py`; `decoder.py` is the model's side of it."""
