py_library(
    name = "runtime",
    srcs = glob(["**/*.py"]),
    data = glob(["**/*.txtpb"]),
    visibility = ["//maxtext:runtime_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/io",
        "@pypi//:jax",
        "@pypi//:numpy",
    ],
)
