"""Reinforcement learning: drawing completions, rewarding them, and making batches of them."""
