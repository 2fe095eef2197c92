py_library(
    name = "smoke",
    srcs = glob(["*.py"]),
    data = ["cases.json"],
    visibility = ["//maxtext:trainers_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/configs",
        "//maxtext/data",
        "//maxtext/reporting",
        "//maxtext/reporting/pages",
        "//maxtext/trainers",
    ],
)
