load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "machines",
    testonly = True,
    srcs = ["machines.py"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//maxtext:main"],
)

pytest_test(
    name = "runtime_test",
    srcs = glob(["*_test.py"]),
    data = ["//:manual"],
    has_slow = True,
    deps = [
        ":machines",
        "//tests:helpers",
    ],
)
