load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "prepare_test",
    deps = [
        "//tests:corpora",
        "//tests:helpers",
    ],
)

pytest_test(
    name = "readers_test",
    deps = ["//tests:corpora"],
)

pytest_test(
    name = "rows_test",
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "sources_test",
    deps = [
        "//tests:corpora",
        "//tests:helpers",
    ],
)

pytest_test(
    name = "samples_assets_test",
    tags = [
        "assets",
        "requires-network",
    ],
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "hub_test",
    deps = [
        "//tests:corpora",
        "//tests:helpers",
    ],
)

pytest_test(
    name = "examples_test",
    deps = [
        "//tests:huggingface",
        "//tests/kernels:forests",
    ],
)

pytest_test(
    name = "traces_assets_test",
    tags = [
        "assets",
        "requires-network",
    ],
    deps = ["//tests:huggingface"],
)
