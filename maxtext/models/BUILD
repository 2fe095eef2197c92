py_library(
    name = "models",
    srcs = glob(["**/*.py"]),
    visibility = ["//maxtext:models_and_above"],
    deps = [
        "//kernels/maxtext_kernels",
        "//maxtext:base",
        "//maxtext/data",
        "//maxtext/parallel",
        "@pypi//:flax",
        "@pypi//:jax",
        "@pypi//:numpy",
        "@pypi//:pydantic",
    ],
)
