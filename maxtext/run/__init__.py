"""Trains any `Job`: resuming, hooks and reports. Nothing here knows a job by name, or `Config`."""
