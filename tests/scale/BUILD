load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "scale_test",
    srcs = glob(["*_test.py"]),
    data = ["//tests:fixtures"],
    has_slow = True,
    deps = [
        "//tests:corpora",
        "//tests:gradients",
        "//tests:helpers",
        "//tests:huggingface",
    ],
)
