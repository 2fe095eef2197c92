load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "adapters_test",
    srcs = glob(["*_test.py"]),
    has_slow = True,
    deps = [
        "//tests:huggingface",
        "@pypi//:qwix",
        "@pypi//:safetensors",
    ],
)
