load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "runtime_test",
    srcs = glob(["*_test.py"]),
    deps = ["//tests:helpers"],
)
