package(default_visibility = ["//tests:__subpackages__"])

exports_files(["run_pytest.py"])

py_library(
    name = "conftest",
    testonly = True,
    srcs = ["conftest.py"],
    data = ["exhaustive.txt"],
    deps = [
        "@pypi//:hypothesis",
        "@pypi//:pytest",
    ],
)

py_library(
    name = "helpers",
    testonly = True,
    srcs = [
        "helpers.py",
        "programs.py",
    ],
    deps = [
        "//maxtext:main",
        "@pypi//:pytest",
    ],
)

py_library(
    name = "gradients",
    testonly = True,
    srcs = ["gradients.py"],
    deps = [
        ":helpers",
        "//tests/kernels:forests",
    ],
)

py_library(
    name = "corpora",
    testonly = True,
    srcs = ["corpora.py"],
    deps = [
        "//maxtext/data",
        "@pypi//:sentencepiece",
    ],
)

py_library(
    name = "reference",
    testonly = True,
    srcs = ["reference_cases.py"],
    data = glob(["reference/**"]),
    deps = [":helpers"],
)

py_library(
    name = "smoke",
    testonly = True,
    srcs = ["smoke.py"],
    deps = [":helpers"],
)

py_library(
    name = "huggingface",
    testonly = True,
    srcs = ["huggingface.py"],
    deps = [
        ":corpora",
        ":reference",
        "@pypi//:safetensors",
    ],
)

py_library(
    name = "hub",
    testonly = True,
    srcs = ["hub.py"],
    deps = [
        ":huggingface",
        "@pypi//:huggingface_hub",
    ],
)

filegroup(
    name = "fixtures",
    srcs = glob(["fixtures/**"]),
)
