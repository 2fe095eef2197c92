py_library(
    name = "inference",
    srcs = glob(["**/*.py"]),
    visibility = ["//maxtext:inference_and_above"],
    deps = [
        "//kernels/maxtext_kernels",
        "//maxtext:base",
        "//maxtext/data",
        "//maxtext/models",
        "//maxtext/parallel",
        "@pypi//:jax",
        "@pypi//:numpy",
    ],
)
