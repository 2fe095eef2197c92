load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "reading",
    testonly = True,
    srcs = [
        "conftest.py",
        "reading.py",
    ],
    deps = [
        "//tests:hub",
        "//tests:huggingface",
        "//tests/kernels:forests",
    ],
)

pytest_test(
    name = "data_test",
    srcs = glob(
        ["*_test.py"],
        exclude = ["*_assets_test.py"],
    ),
    data = ["//tests:fixtures"],
    has_slow = True,
    deps = [":reading"],
)

pytest_test(
    name = "assets_test",
    srcs = glob(["*_assets_test.py"]),
    tags = [
        "assets",
        "requires-network",
    ],
    deps = ["//tests:huggingface"],
)
