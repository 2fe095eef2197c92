py_library(
    name = "cli",
    srcs = glob(["**/*.py"]),
    visibility = ["//maxtext:cli_and_above"],
    deps = [
        "//:command",
        "//maxtext:base",
        "//maxtext/commands",
        "//maxtext/configs",
        "//maxtext/data",
        "//maxtext/io",
        "//maxtext/jobs",
        "//maxtext/models",
        "//maxtext/reporting",
        "//maxtext/runtime",
        "@pypi//:jax",
    ],
)
