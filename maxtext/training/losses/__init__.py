"""Losses on tiles of logits, which never exist whole."""
