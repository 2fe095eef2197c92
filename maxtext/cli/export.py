"""`maxtext export`"""

from maxtext.trainers.export import export as main

__all__ = ["main"]
