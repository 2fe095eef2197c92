cc_binary(
    name = "fma_peak",
    srcs = ["fma_peak.cc"],
    copts = ["-ffp-contract=fast"],
    deps = ["//kernels/cpu:kernels"],
)

cc_binary(
    name = "memory_bandwidth",
    srcs = ["memory_bandwidth.cc"],
    copts = ["-O3"],
    linkopts = ["-pthread"],
)

py_library(
    name = "measure",
    srcs = ["measure.py"],
    data = [
        "torch_peer.py",
        ":fma_peak",
    ],
    deps = [
        "//kernels/maxtext_kernels",
        "//maxtext/cli",
        "//maxtext/data",
        "//maxtext/parallel",
        "//third_party:accelerator",
        "@pypi//:jax",
        "@pypi//:numpy",
    ],
)

py_binary(
    name = "attention",
    srcs = ["attention.py"],
    deps = [
        ":measure",
        "//kernels/maxtext_kernels",
        "//maxtext/commands",
    ],
)

[py_binary(
    name = name,
    srcs = [name + ".py"],
    deps = [
        ":measure",
        "//maxtext:main",
    ],
) for name in [
    "cross_entropy",
    "data",
    "delta_net",
    "diloco",
    "optimizers",
    "train_step",
]]

[py_binary(
    name = name,
    srcs = [name + ".py"],
    deps = [":train_step"],
) for name in [
    "distill",
    "fine_tuning",
    "mixture",
    "qlora",
    "trees",
]]

[py_binary(
    name = name,
    srcs = [name + ".py"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//maxtext:main"],
) for name in [
    "checks",
    "soak",
]]

py_binary(
    name = "streaming",
    srcs = ["streaming.py"],
    deps = [":data"],
)

py_binary(
    name = "decoding",
    srcs = ["decoding.py"],
    data = [
        "decoding_peer.py",
        ":memory_bandwidth",
    ],
    deps = [
        ":measure",
        "//maxtext:main",
    ],
)

py_binary(
    name = "post_training",
    srcs = ["post_training.py"],
    data = ["post_training_peer.py"],
    deps = [":train_step"],
)

py_binary(
    name = "lm_eval_tasks",
    srcs = ["lm_eval_tasks.py"],
    data = ["lm_eval_peer.py"],
    tags = ["manual"],  # It installs lm-eval.
    deps = [
        ":measure",
        "//maxtext:main",
        "//third_party:lm_eval",
    ],
)

py_binary(
    name = "bucket",
    testonly = True,
    srcs = ["bucket.py"],
    deps = [
        ":measure",
        "//maxtext:main",
        "//tests/io:servers",
    ],
)
