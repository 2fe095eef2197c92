py_library(
    name = "cli",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:cli_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/configs",
        "//maxtext/parallel",
        "//maxtext/reporting",
        "//maxtext/reporting/pages",
        "//maxtext/trainers",
        "//maxtext/trainers/post_train/distillation",
        "//maxtext/trainers/post_train/sft",
        "//maxtext/trainers/pre_train",
        "//maxtext/trainers/smoke",
        "@pypi//:jax",
        "@pypi//:rich",
    ],
)
