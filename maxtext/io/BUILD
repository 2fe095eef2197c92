py_library(
    name = "io",
    srcs = glob(["**/*.py"]),
    visibility = ["//maxtext:io_and_above"],
    deps = [
        "//maxtext:base",
        "@pypi//:aiohttp",
        "@pypi//:datasets",
        "@pypi//:etils",
        "@pypi//:fsspec",
        "@pypi//:gcsfs",
        "@pypi//:huggingface_hub",
        "@pypi//:orbax_checkpoint",
        "@pypi//:s3fs",
        "@pypi//:tensorstore",
    ],
)
