"""`maxtext generate`"""

from maxtext.trainers.generate import generate as main

__all__ = ["main"]
