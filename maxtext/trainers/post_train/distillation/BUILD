py_library(
    name = "distillation",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:trainers_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/checkpoints",
        "//maxtext/configs",
        "//maxtext/data",
        "//maxtext/models",
        "//maxtext/parallel",
        "//maxtext/reporting",
        "//maxtext/trainers",
        "//maxtext/trainers/post_train",
        "//maxtext/training",
        "@pypi//:jax",
        "@pypi//:numpy",
    ],
)
