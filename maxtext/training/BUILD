py_library(
    name = "training",
    srcs = glob(["**/*.py"]),
    visibility = ["//maxtext:training_and_above"],
    deps = [
        "//kernels/maxtext_kernels",
        "//maxtext:base",
        "//maxtext/data",
        "//maxtext/inference",
        "//maxtext/io",
        "//maxtext/models",
        "//maxtext/parallel",
        "//maxtext/reporting",
        "//maxtext/runtime",
        "@pypi//:jax",
        "@pypi//:numpy",
        "@pypi//:optax",
    ],
)
