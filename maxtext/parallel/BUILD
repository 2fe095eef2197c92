py_library(
    name = "parallel",
    srcs = glob(["**/*.py"]),
    visibility = ["//maxtext:parallel_and_above"],
    deps = [
        "//kernels/maxtext_kernels",
        "//maxtext:base",
        "@pypi//:flax",
        "@pypi//:jax",
        "@pypi//:numpy",
    ],
)
