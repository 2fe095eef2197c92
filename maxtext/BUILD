exports_files(["BUILD"])  # A test compares its commands with the table.

py_library(
    name = "base",
    srcs = [
        "__init__.py",
        "_compat.py",
        "errors.py",
        "keys.py",
    ],
    data = ["py.typed"],
    visibility = ["//:__subpackages__"],
    deps = [
        "@pypi//:jax",
        "@pypi//:pydantic",
        "@pypi//:qwix",
    ],
)

py_library(
    name = "api",
    srcs = [
        "api.py",
        "api_types.py",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":base",
        "//maxtext/data",
        "//maxtext/jobs",
        "//maxtext/models",
        "//maxtext/python_api",
        "//maxtext/training",
    ],
)

py_library(
    name = "main",
    srcs = ["__main__.py"],
    visibility = ["//:__subpackages__"],
    deps = [
        ":api",
        "//maxtext/cli",
        "//maxtext/trainers",
    ],
)

[py_binary(
    name = command,
    srcs = ["__main__.py"],
    args = [command],
    main = "__main__.py",
    tags = ["manual"] if command == "eval" else [],  # `//...` need not install lm-eval.
    deps = [
        ":api",  # For the file of custom_job.
        "//maxtext/cli",
        "//third_party:accelerator",
    ] + (["//third_party:lm_eval"] if command == "eval" else []),
) for command in [
    "cache",
    "chat",
    "check",
    "distill",
    "doctor",
    "dpo",
    "eval",
    "export",
    "generate",
    "inspect",
    "launch",
    "plan",
    "prepare",
    "report",
    "rl",
    "score",
    "sft",
    "smoke",
    "teacher-logits",
    "train",
]]

# Imports point down this list. Each layer is visible to itself and to those above it.
LAYERS = [
    "trainers",
    "python_api",
    "cli",
    "commands",
    "jobs",
    "configs",
    "run",
    "training",
    "inference",
    "reporting",
    "checkpoints",
    "models",
    "data",
    "parallel",
    "runtime",
    "io",
]

[package_group(
    name = layer + "_and_above",
    packages = ["//maxtext/%s/..." % above for above in LAYERS[:index + 1]] + [
        "//benchmarks",
        "//maxtext",
        "//tests/...",
    ],
) for index, layer in enumerate(LAYERS)]
