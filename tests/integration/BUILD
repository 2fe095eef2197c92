load("//tests:defs.bzl", "pytest_test")

# With a real vocabulary, the optimiser that tests/conftest.py switches off pays for itself.
OPTIMIZED = {"XLA_FLAGS": "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"}

pytest_test(
    name = "pretraining_test",
    srcs = [
        "automatic_test.py",
        "bfloat16_test.py",
        "damage_test.py",
        "equalities_test.py",
        "formats_test.py",
        "plan_test.py",
        "run_keys_test.py",
        "smoke_test.py",
        "train_test.py",
    ],
    data = ["//tests:fixtures"],
    has_slow = True,
    deps = [
        "//tests:corpora",
        "//tests:helpers",
        "//tests:huggingface",
        "//tests:smoke",
        "@pypi//:tensorboard",
    ],
)

pytest_test(
    name = "post_training_test",
    srcs = [
        "distill_test.py",
        "endings_test.py",
        "export_test.py",
        "generate_test.py",
        "huggingface_test.py",
        "reference_test.py",
        "score_test.py",
        "sft_test.py",
        "stored_weights_test.py",
        "tokenizer_copy_test.py",
    ],
    has_slow = True,
    deps = [
        "//tests:huggingface",
        "//tests/kernels:forests",
    ],
)

pytest_test(
    name = "hosts_test",
    data = [
        "faulty.py",
        "in_flight.py",
    ],
    has_slow = True,
    deps = ["//tests:huggingface"],
)

pytest_test(
    name = "ahead_of_time_test",
    data = [
        "counting.py",
        "//tests:fixtures",
    ],
    has_slow = True,
    deps = [
        "//tests:corpora",
        "//tests:helpers",
    ],
)

pytest_test(
    name = "doctor_test",
    has_slow = True,
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "resume_test",
    has_slow = True,
    deps = [
        "//tests:corpora",
        "//tests:helpers",
    ],
)

pytest_test(
    name = "maxtext_commands_test",
    data = ["//:manual"],
    has_slow = True,
    deps = ["//tests:hub"],
)

pytest_test(
    name = "manual_test",
    data = ["//:manual"],
    tags = ["slow"],
    deps = ["//tests:helpers"],
)

pytest_test(
    name = "distill_assets_test",
    env = OPTIMIZED,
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
    env = OPTIMIZED,
    shard_count = 2,
    tags = ["assets"],
    deps = ["//tests:smoke"],
)
