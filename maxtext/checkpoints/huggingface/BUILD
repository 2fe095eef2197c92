py_library(
    name = "huggingface",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:checkpoints_and_above"],
    deps = [
        "//maxtext:base",
        "//maxtext/data",
        "//maxtext/models",
        "@pypi//:flax",
        "@pypi//:jax",
        "@pypi//:numpy",
        "@pypi//:safetensors",
        "@pypi//:sentencepiece",
        "@pypi//:tokenizers",
    ],
)
