load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "cases",
    testonly = True,
    srcs = ["cases.py"],
    deps = [
        "//tests:huggingface",
        "@pypi//:tokenizers",
    ],
)

pytest_test(
    name = "exporting_test",
    srcs = glob(["*_test.py"]),
    data = ["//tests:fixtures"],
    has_slow = True,
    deps = [
        ":cases",
        "//tests:hub",
        "@pypi//:gguf",
        "@pypi//:huggingface_hub",
        "@pypi//:markdown_it_py",
        "@pypi//:pyyaml",
    ],
)
