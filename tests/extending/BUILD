load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "extending_test",
    srcs = glob(["*_test.py"]),
    deps = ["//tests:huggingface"],
)
