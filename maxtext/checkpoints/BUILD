py_library(
    name = "checkpoints",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:checkpoints_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/models",
        "//maxtext/parallel",
        "@pypi//:etils",
        "@pypi//:flax",
        "@pypi//:jax",
        "@pypi//:numpy",
        "@pypi//:orbax_checkpoint",
    ],
)
