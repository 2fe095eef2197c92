load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "cases",
    testonly = True,
    srcs = [
        "cases.py",
        "threads.py",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//tests:helpers",
        "//tests:huggingface",
    ],
)

pytest_test(
    name = "post_training_test",
    srcs = glob(["*_test.py"]),
    data = ["//tests:fixtures"],
    has_slow = True,
    deps = [
        ":cases",
        "//tests:hub",
        "@pypi//:pyarrow",
    ],
)
