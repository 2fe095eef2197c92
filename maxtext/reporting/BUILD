py_library(
    name = "reporting",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:reporting_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/data",
        "//maxtext/data/readers",
        "@pypi//:absl_py",
        "@pypi//:jax",
        "@pypi//:numpy",
        "@pypi//:rich",
        "@pypi//:wandb",
    ],
)
