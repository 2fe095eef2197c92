load("//release:wheel.bzl", "wheel")

exports_files([
    ".bazelversion",
    "pyproject.toml",
])

py_library(
    name = "command",
    srcs = glob(["_maxtext_forest/*.py"]),
    visibility = ["//maxtext:__subpackages__"],
)

filegroup(
    name = "manual",
    srcs = [
        "LICENSE",
        "README.md",
    ] + glob([
        "docs/*",
        "examples/*",
    ]),
    visibility = ["//tests:__subpackages__"],
)

# A folder, bazel-bin/wheel, as the wheel's name depends on the machine.
wheel(
    name = "wheel",
    srcs = [
        "LICENSE",
        "README.md",
        "pyproject.toml",
        "setup.py",
    ],
    library = "//maxtext:main",
)
