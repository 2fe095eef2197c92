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
        "@pypi//:pydantic",
        "@pypi//:pyyaml",
    ],
)
