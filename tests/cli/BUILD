load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "commands_test",
    data = ["//maxtext:BUILD"],
    deps = ["//tests:helpers"],
)
