load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "forests",
    testonly = True,
    srcs = ["forests.py"],
    visibility = ["//tests:__subpackages__"],
    deps = ["@pypi//:numpy"],
)

pytest_test(
    name = "python_test",
    srcs = glob(["*_test.py"]),
    has_slow = True,
    deps = [
        ":forests",
        "//kernels/maxtext_kernels",
    ],
)

cc_test(
    name = "kernels_test",
    srcs = ["kernels_test.cc"],
    tags = ["native"],
    deps = ["//kernels/cpu:kernels"],
)

cc_test(
    name = "decode_test",
    srcs = ["decode_test.cc"],
    tags = ["native"],
    deps = ["//kernels/cpu:kernels"],
)

cc_test(
    name = "delta_test",
    srcs = ["delta_test.cc"],
    tags = ["native"],
    deps = ["//kernels/cpu:kernels"],
)
