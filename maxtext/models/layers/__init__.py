"""One file for each kind of layer, with its config, weights, FLOPs and cache.

Attribute names are the paths in MaxText's checkpoints. A layer computes in its input's dtype.
"""
