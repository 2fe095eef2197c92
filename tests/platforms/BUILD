load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "platforms",
    testonly = True,
    srcs = [
        "compiling.py",
        "platforms.py",
    ],
    deps = [
        "//tests:helpers",
        "//third_party:accelerator",
    ],
)

[pytest_test(
    name = name,
    tags = tags,
    deps = [
        ":platforms",
        "//tests:corpora",
        "//tests/kernels:forests",
    ],
) for name, tags in {
    "gpu_compile_test": [
        "compile",
        "compile_gpu",
    ],
    "kernel_test": ["platform"],
    "tpu_compile_test": ["compile"],
    "tpu_lowering_test": [],
    "training_test": ["platform"],
}.items()]
