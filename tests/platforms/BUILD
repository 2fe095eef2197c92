load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "platforms",
    testonly = True,
    srcs = ["platforms.py"],
    deps = [
        "//tests:helpers",
        "//third_party:accelerator",
    ],
)

[pytest_test(
    name = name,
    tags = [tag],
    deps = [
        ":platforms",
        "//tests:corpora",
        "//tests/kernels:forests",
    ],
) for name, tag in {
    "kernel_test": "platform",
    "kernel_compile_test": "compile",
    "plan_compile_test": "compile",
    "training_test": "platform",
}.items()]
