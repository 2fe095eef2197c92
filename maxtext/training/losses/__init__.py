"""Losses that are computed a few tokens at a time, so that all logits are never in memory."""
