load("//tests:defs.bzl", "pytest_test")

[pytest_test(
    name = name,
    deps = [
        "//tests:corpora",
        "//tests:helpers",
    ],
) for name in [
    "damage_test",
    "equalities_test",
    "plan_test",
    "resume_test",
]]

pytest_test(
    name = "train_test",
    deps = [
        "//tests:corpora",
        "//tests:helpers",
        "@pypi//:tensorboard",
    ],
)

pytest_test(
    name = "gcs_test",
    data = ["gcs_emulator.py"],
    tags = ["slow"],
    deps = [
        "//tests:corpora",
        "//tests:huggingface",
        "@pypi//:gcp_storage_emulator",
    ],
)

pytest_test(
    name = "reference_test",
    deps = ["//tests:reference"],
)

pytest_test(
    name = "score_test",
    deps = [
        "//tests:reference",
        "//tests/kernels:forests",
    ],
)

[pytest_test(
    name = name,
    deps = ["//tests:huggingface"],
) for name in [
    "distill_test",
    "generate_test",
    "huggingface_test",
    "sft_test",
]]

pytest_test(
    name = "hosts_test",
    data = ["faulty.py"],
    deps = ["//tests:huggingface"],
)

pytest_test(
    name = "formats_test",
    data = ["//tests:fixtures"],
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "smoke_test",
    deps = [
        "//tests:corpora",
        "//tests:smoke",
    ],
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
