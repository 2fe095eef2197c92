py_library(
    name = "readers",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:data_and_above"],
    deps = [
        "//maxtext:base",
        "@pypi//:array_record",
        "@pypi//:google_crc32c",
        "@pypi//:numpy",
        "@pypi//:protobuf",
        "@pypi//:pyarrow",
    ],
)
