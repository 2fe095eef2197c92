py_library(
    name = "cli",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:cli_and_above"],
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
