py_binary(
    name = "build_wheel",
    srcs = ["build_wheel.py"],
    visibility = ["//:__pkg__"],
    deps = [
        "@pypi//:auditwheel",
        "@pypi//:setuptools",
        "@pypi//:wheel",
    ],
)
