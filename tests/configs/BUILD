load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "loader_test",
    srcs = [
        "implied_type_test.py",
        "loader_test.py",
        "maxtext_keys_test.py",
    ],
    deps = ["//tests:reference"],
)

pytest_test(
    name = "maxtext_names_test",
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "named_models_test",
    deps = ["//tests:reference"],
)
