load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "runs_test",
    srcs = [
        "base_weights_test.py",
        "best_test.py",
        "short_form_test.py",
    ],
    data = ["//tests:fixtures"],
    has_slow = True,
    deps = [
        "//tests:hub",
        "//tests:huggingface",
    ],
)
