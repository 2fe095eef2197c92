"""What must lie outside the package `maxtext`, whose files Google's MaxText would overwrite."""
