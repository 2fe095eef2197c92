py_library(
    name = "data",
    srcs = glob(["*.py"]),
    visibility = ["//maxtext:data_and_above"],
    deps = [
        "//kernels/maxtext_kernels",
        "//maxtext:base",
        "//maxtext/data/readers",
        "//maxtext/parallel",
        "@pypi//:datasets",
        "@pypi//:huggingface_hub",
        "@pypi//:jax",
        "@pypi//:jinja2",
        "@pypi//:numpy",
        "@pypi//:sentencepiece",
        "@pypi//:tiktoken",
        "@pypi//:tokenizers",
    ],
)
