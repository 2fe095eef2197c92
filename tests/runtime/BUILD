load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "rendezvous_test",
    deps = ["//tests:helpers"],
)
