load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "pretraining_test",
    srcs = [
        "damage_test.py",
        "equalities_test.py",
        "formats_test.py",
        "plan_test.py",
        "smoke_test.py",
        "train_test.py",
    ],
    data = ["//tests:fixtures"],
    has_slow = True,
    deps = [
        "//tests:corpora",
        "//tests:helpers",
        "//tests:smoke",
        "@pypi//:tensorboard",
    ],
)

pytest_test(
    name = "post_training_test",
    srcs = [
        "distill_test.py",
        "generate_test.py",
        "huggingface_test.py",
        "reference_test.py",
        "score_test.py",
        "sft_test.py",
    ],
    has_slow = True,
    deps = [
        "//tests:huggingface",
        "//tests/kernels:forests",
    ],
)

pytest_test(
    name = "processes_test",
    srcs = [
        "hosts_test.py",
        "resume_test.py",
    ],
    data = ["faulty.py"],
    has_slow = True,
    deps = ["//tests:huggingface"],
)

pytest_test(
    name = "manual_test",
    data = ["//:manual"],
    tags = ["slow"],
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "distill_assets_test",
    tags = ["assets"],
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "reference_assets_test",
    tags = ["assets"],
    deps = ["//tests:reference"],
)

pytest_test(
    name = "smoke_assets_test",
    timeout = "eternal",
    shard_count = 2,
    tags = ["assets"],
    deps = ["//tests:smoke"],
)
