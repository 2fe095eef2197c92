py_library(
    name = "checkpoints",
    srcs = glob(["*.py"]),
    visibility = [
        "//benchmarks:__pkg__",
        "//maxtext/cli:__subpackages__",
        "//maxtext/configs:__subpackages__",
        "//maxtext/reporting:__subpackages__",
        "//maxtext/trainers:__subpackages__",
        "//maxtext/training:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//maxtext:base",
        "//maxtext/models",
        "//maxtext/parallel",
        "@pypi//:etils",
        "@pypi//:jax",
        "@pypi//:numpy",
        "@pypi//:orbax_checkpoint",
    ],
)
