py_library(
    name = "run",
    srcs = glob(["**/*.py"]),
    visibility = ["//maxtext:run_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/checkpoints",
        "//maxtext/data",
        "//maxtext/io",
        "//maxtext/models",
        "//maxtext/parallel",
        "//maxtext/reporting",
        "//maxtext/runtime",
        "//maxtext/training",
        "@pypi//:jax",
        "@pypi//:optax",
    ],
)
