"""Orbax checkpoints in MaxText's layout, and Hugging Face folders.

Orbax takes half a second to import, so `save` and `restore` are imported only where they are used.
"""
