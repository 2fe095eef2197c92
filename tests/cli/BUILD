load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "commands_test",
    srcs = [
        "check_test.py",
        "commands_test.py",
        "help_test.py",
        "timed_checks_test.py",
    ],
    data = ["//maxtext:BUILD"],
    deps = [
        "//benchmarks:checks",
        "//tests:helpers",
    ],
)

# Four of the examples download a model by name.
pytest_test(
    name = "examples_assets_test",
    tags = [
        "assets",
        "requires-network",
    ],
    deps = ["//tests:helpers"],
)
