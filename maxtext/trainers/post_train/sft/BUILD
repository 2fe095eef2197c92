py_library(
    name = "sft",
    srcs = glob(["*.py"]),
    visibility = [
        "//benchmarks:__pkg__",
        "//maxtext/cli:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//maxtext:base",
        "//maxtext/configs",
        "//maxtext/trainers",
        "//maxtext/training",
        "@pypi//:jax",
    ],
)
