load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "forests",
    testonly = True,
    srcs = ["forests.py"],
    visibility = ["//tests:__subpackages__"],
    deps = ["@pypi//:numpy"],
)

[pytest_test(
    name = name,
    deps = [
        ":forests",
        "//kernels/maxtext_kernels",
    ],
) for name in [
    "attention_test",
    "masks_test",
    "matmul_test",
    "selection_test",
    "transforms_test",
]]

cc_test(
    name = "kernels_test",
    srcs = ["kernels_test.cc"],
    tags = ["native"],
    deps = ["//kernels/cpu:kernels"],
)
