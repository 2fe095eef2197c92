"""Reinforcement learning, at MaxText's module path."""
