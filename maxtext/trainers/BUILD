py_library(
    name = "trainers",
    srcs = glob(["**/*.py"]),
    visibility = ["//maxtext:trainers_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/cli",
    ],
)
