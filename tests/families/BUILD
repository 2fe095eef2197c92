load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "families_test",
    srcs = glob(
        ["*_test.py"],
        exclude = ["*_assets_test.py"],
    ),
    has_slow = True,
    deps = [
        "//tests:huggingface",
        "//tests/kernels:forests",
    ],
)

# It downloads a model by name.
pytest_test(
    name = "gpt2_assets_test",
    tags = [
        "assets",
        "requires-network",
    ],
    deps = ["//tests:huggingface"],
)
