py_library(
    name = "post_train",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:trainers_and_above"],
    deps = [
        "//maxtext:base",
    ],
)
