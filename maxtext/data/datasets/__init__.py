"""The packaged data sets. Each follows `data.dataset.Dataset`."""
