load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "adapters_test",
    srcs = glob(["*_test.py"]),
    has_slow = True,
    deps = [
        "//tests:hub",
        "//tests:huggingface",
        "//tests:reference",
        "@pypi//:qwix",
        "@pypi//:safetensors",
    ],
)
