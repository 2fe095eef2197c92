load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "inference_test",
    srcs = glob(
        ["*_test.py"],
        exclude = ["*_assets_test.py"],
    ),
    has_slow = True,
    deps = [
        "//tests:helpers",
        "@pypi//:tokenizers",
    ],
)

# It downloads a model by name.
pytest_test(
    name = "smollm2_assets_test",
    tags = [
        "assets",
        "requires-network",
    ],
    deps = ["//tests:huggingface"],
)
