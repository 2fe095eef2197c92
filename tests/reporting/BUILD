load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "trackers_test",
    srcs = [
        "cuda_profiler_test.py",
        "metric_files_test.py",
        "report_test.py",
        "saved_config_test.py",
        "trackers_test.py",
    ],
    data = ["//tests:fixtures"],
    has_slow = True,
    deps = ["//tests:helpers"],
)

py_library(
    name = "browsing",
    testonly = True,
    srcs = [
        "browsing.py",
        "conftest.py",
    ],
    deps = [
        "@pypi//:playwright",
        "@pypi//:pytest",
    ],
)

pytest_test(
    name = "pages_test",
    srcs = [
        "pages_test.py",
        "smoke_page_test.py",
    ],
    data = ["//tests:fixtures"],
    tags = ["browser"],
    deps = [
        ":browsing",
        "//tests:helpers",
        "//tests/io:servers",
    ],
)
