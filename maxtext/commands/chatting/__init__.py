"""The parts of `maxtext chat`."""
