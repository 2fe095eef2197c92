py_library(
    name = "pages",
    srcs = glob(["*.py"]),
    data = glob([
        "*.css",
        "*.html",
        "*.js",
    ]),
    visibility = ["//maxtext:reporting_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/reporting",
        "@pypi//:jinja2",
        "@pypi//:numpy",
        "@pypi//:pyarrow",
    ],
)
