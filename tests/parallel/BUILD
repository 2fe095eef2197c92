load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "mesh_test",
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "roll_call_test",
    deps = ["//tests:helpers"],
)
