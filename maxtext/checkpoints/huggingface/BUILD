py_library(
    name = "huggingface",
    srcs = glob(["*.py"]),
    visibility = [
        "//benchmarks:__pkg__",
        "//maxtext/checkpoints:__subpackages__",
        "//maxtext/cli:__subpackages__",
        "//maxtext/configs:__subpackages__",
        "//maxtext/reporting:__subpackages__",
        "//maxtext/trainers:__subpackages__",
        "//maxtext/training:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//maxtext:base",
        "//maxtext/data",
        "//maxtext/models",
        "@pypi//:flax",
        "@pypi//:jax",
        "@pypi//:numpy",
        "@pypi//:safetensors",
        "@pypi//:tokenizers",
    ],
)
