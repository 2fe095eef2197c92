load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "cross_entropy_test",
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "distillation_test",
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "program_test",
    deps = ["//tests:helpers"],
)
