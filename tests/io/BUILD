load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "servers",
    testonly = True,
    srcs = [
        "conftest.py",
        "gcs_emulator.py",
        "hierarchical.py",
        "s3_server.py",
        "servers.py",
        "strict_gcs.py",
    ],
    visibility = [
        "//benchmarks:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        "@pypi//:aiohttp",
        "@pypi//:flask",
        "@pypi//:flask_cors",
        "@pypi//:fsspec",
        "@pypi//:gcp_storage_emulator",
        "@pypi//:gcsfs",
        "@pypi//:google_crc32c",
        "@pypi//:moto",
        "@pypi//:pytest",
    ],
)

pytest_test(
    name = "storage_test",
    srcs = [
        "gcs_limits_test.py",
        "storage_test.py",
    ],
    deps = [
        ":servers",
        "//maxtext/checkpoints",
        "//maxtext/io",
    ],
)

pytest_test(
    name = "bucket_data_test",
    srcs = [
        "bucket_cache_test.py",
        "bucket_data_test.py",
        "bucket_weights_test.py",
    ],
    data = ["//tests:fixtures"],
    deps = [
        ":servers",
        "//tests:corpora",
        "//tests:helpers",
        "//tests:huggingface",
    ],
)

pytest_test(
    name = "bucket_runs_test",
    srcs = [
        "bucket_hosts_test.py",
        "bucket_metrics_test.py",
        "bucket_runs_test.py",
    ],
    tags = ["slow"],
    deps = [
        ":servers",
        "//tests:corpora",
        "//tests:helpers",
        "//tests:huggingface",
    ],
)
