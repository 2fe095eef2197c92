py_library(
    name = "post_train",
    srcs = glob(["*.py"]),
    visibility = [
        "//benchmarks:__pkg__",
        "//maxtext/cli:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//maxtext:base",
    ],
)
