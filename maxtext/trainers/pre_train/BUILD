py_library(
    name = "pre_train",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:trainers_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/configs",
        "//maxtext/trainers",
        "//maxtext/training",
        "@pypi//:jax",
    ],
)
