"""Decoder-only transformers, written in Flax NNX, whose stack of blocks runs under NNX or Linen.

Shapes: B rows, T tokens in a row, E embedding, H query heads, K key-value heads, D head size,
F width of the MLP, L layers, V vocabulary.
"""
