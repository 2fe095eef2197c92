py_library(
    name = "sft",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:trainers_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/configs",
        "//maxtext/trainers",
        "//maxtext/trainers/post_train",
        "//maxtext/training",
        "@pypi//:jax",
    ],
)
