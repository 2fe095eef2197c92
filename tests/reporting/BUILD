load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "trackers_test",
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "pages_test",
    tags = ["browser"],
    deps = [
        "//tests:helpers",
        "@pypi//:playwright",
    ],
)
