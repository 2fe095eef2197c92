py_library(
    name = "reporting",
    srcs = glob(["**/*.py"]),
    data = glob([
        "**/*.css",
        "**/*.html",
        "**/*.js",
    ]),
    visibility = ["//maxtext:reporting_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/checkpoints",
        "//maxtext/data",
        "//maxtext/io",
        "@pypi//:absl_py",
        "@pypi//:jax",
        "@pypi//:jinja2",
        "@pypi//:numpy",
        "@pypi//:pyarrow",
        "@pypi//:rich",
        "@pypi//:wandb",
    ],
)
