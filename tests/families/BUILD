load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "families_test",
    srcs = glob(
        ["*_test.py"],
        exclude = ["*_assets_test.py"],
    ),
    has_slow = True,
    deps = ["//tests:huggingface"],
)
