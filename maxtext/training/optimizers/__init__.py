"""The packaged optimizers, each a function that returns an Optax transformation."""
