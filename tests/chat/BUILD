load("//tests:defs.bzl", "pytest_test")

py_library(
    name = "parts",
    testonly = True,
    srcs = [
        "conftest.py",
        "prompt_rows.py",
        "speller.py",
    ],
    deps = [
        "//tests:helpers",
        "//tests:huggingface",
        "@pypi//:jax",
        "@pypi//:numpy",
        "@pypi//:pytest",
    ],
)

pytest_test(
    name = "chat_test",
    srcs = [
        "chat_test.py",
        "resume_test.py",
        "terminal_test.py",
    ],
    data = ["//tests:fixtures"],
    has_slow = True,
    deps = [
        ":parts",
        "//tests:helpers",
        "//tests:huggingface",
        "@pypi//:jax",
        "@pypi//:numpy",
    ],
)

pytest_test(
    name = "bucket_test",
    tags = ["slow"],
    deps = [
        ":parts",
        "//tests/io:servers",
    ],
)
