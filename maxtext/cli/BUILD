py_library(
    name = "cli",
    srcs = glob(["*.py"]),
    visibility = [
        "//benchmarks:__pkg__",
        "//maxtext:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//maxtext:base",
        "//maxtext/configs",
        "//maxtext/parallel",
        "//maxtext/reporting",
        "//maxtext/trainers",
        "//maxtext/trainers/post_train/sft",
        "//maxtext/trainers/pre_train",
        "@pypi//:jax",
        "@pypi//:rich",
    ],
)
