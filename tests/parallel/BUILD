load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "mesh_test",
    deps = [
        "//tests:helpers",
        "//tests/runtime:machines",
    ],
)
