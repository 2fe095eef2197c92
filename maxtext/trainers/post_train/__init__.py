"""Jobs that start from a trained model."""
