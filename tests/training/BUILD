load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "training_test",
    srcs = glob(["*_test.py"]),
    has_slow = True,
    deps = [
        "//tests:gradients",
        "//tests:helpers",
        "//tests:huggingface",
        "//tests/kernels:forests",
    ],
)
