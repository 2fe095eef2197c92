load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "servers",
    testonly = True,
    srcs = [
        "conftest.py",
        "gcs_emulator.py",
        "s3_server.py",
        "servers.py",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "@pypi//:flask",
        "@pypi//:flask_cors",
        "@pypi//:fsspec",
        "@pypi//:gcp_storage_emulator",
        "@pypi//:moto",
        "@pypi//:pytest",
    ],
)

pytest_test(
    name = "storage_test",
    deps = [
        ":servers",
        "//maxtext/io",
    ],
)

pytest_test(
    name = "bucket_runs_test",
    tags = ["slow"],
    deps = [
        ":servers",
        "//tests:corpora",
        "//tests:helpers",
        "//tests:huggingface",
    ],
)
