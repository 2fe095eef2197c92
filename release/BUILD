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

py_binary(
    name = "api_page",
    srcs = ["api_page.py"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//maxtext:api"],
)
