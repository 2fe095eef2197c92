"""Generating tokens from a model: the cache, sampling and streamed text."""
