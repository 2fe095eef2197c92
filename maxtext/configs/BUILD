py_library(
    name = "configs",
    srcs = glob(["**/*.py"]),
    data = glob(["**/*.yml"]),
    visibility = ["//maxtext:configs_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/checkpoints",
        "//maxtext/data",
        "//maxtext/io",
        "//maxtext/models",
        "//maxtext/runtime",
        "@pypi//:pydantic",
        "@pypi//:pyyaml",
    ],
)
