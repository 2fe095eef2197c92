py_library(
    name = "training",
    srcs = glob(["*.py"]),
    visibility = [
        "//benchmarks:__pkg__",
        "//maxtext/cli:__subpackages__",
        "//maxtext/configs:__subpackages__",
        "//maxtext/trainers:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//maxtext:base",
        "//maxtext/data",
        "//maxtext/models",
        "//maxtext/parallel",
        "//maxtext/reporting",
        "@pypi//:flax",
        "@pypi//:jax",
        "@pypi//:numpy",
        "@pypi//:optax",
    ],
)
