py_library(
    name = "configs",
    srcs = glob(["**/*.py"]),
    data = glob(["**/*.yml"]),
    visibility = ["//maxtext:configs_and_above"],
    deps = [
        "//kernels/maxtext_kernels",
        "//maxtext:base",
        "//maxtext/checkpoints",
        "//maxtext/data",
        "//maxtext/io",
        "//maxtext/models",
        "//maxtext/parallel",
        "//maxtext/training",
        "@pypi//:jax",
        "@pypi//:pydantic",
        "@pypi//:pyyaml",
    ],
)
