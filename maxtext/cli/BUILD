py_library(
    name = "cli",
    srcs = glob(["**/*.py"]),
    visibility = ["//maxtext:cli_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/configs",
        "//maxtext/io",
        "//maxtext/reporting",
        "//maxtext/runtime",
        "//maxtext/trainers",
        "@pypi//:jax",
        "@pypi//:rich",
    ],
)
