load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "mesh_test",
    srcs = glob(["*_test.py"]),
    has_slow = True,
    deps = [
        "//tests:corpora",
        "//tests:helpers",
        "//tests/runtime:machines",
    ],
)
