py_library(
    name = "parallel",
    srcs = glob(["*.py"]),
    data = ["h100.txtpb"],
    visibility = [
        "//benchmarks:__pkg__",
        "//maxtext/checkpoints:__subpackages__",
        "//maxtext/cli:__subpackages__",
        "//maxtext/configs:__subpackages__",
        "//maxtext/data:__subpackages__",
        "//maxtext/models:__subpackages__",
        "//maxtext/reporting:__subpackages__",
        "//maxtext/trainers:__subpackages__",
        "//maxtext/training:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//kernels/maxtext_kernels",
        "//maxtext:base",
        "@pypi//:jax",
        "@pypi//:numpy",
    ],
)
