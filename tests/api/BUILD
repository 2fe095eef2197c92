load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "api_test",
    srcs = glob(["*_test.py"]),
    data = ["//:manual"],
    has_slow = True,
    deps = [
        "//release:api_page",
        "//tests:huggingface",
        "//tests/post_training:cases",
        "@pypi//:datasets",
        "@pypi//:ipykernel",
        "@pypi//:nbclient",
        "@pypi//:nbformat",
        "@pypi//:pyarrow",
    ],
)
