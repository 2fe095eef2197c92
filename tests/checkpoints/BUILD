load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "restore_test",
    deps = ["//tests:reference"],
)

pytest_test(
    name = "tokenizer_files_test",
    deps = [
        "//tests:corpora",
        "//tests:helpers",
    ],
)
