load("//tests:defs.bzl", "pytest_test")

# With no GPU nothing can be timed, yet the autotuner compiles its candidates: a third of the time.
# `planned_program` in gpu_compile_test.py sets its own flags, and so still has it.
_NO_AUTOTUNING = {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}

py_library(
    name = "platforms",
    testonly = True,
    srcs = [
        "compiling.py",
        "gpus.py",
        "platforms.py",
    ],
    deps = [
        "//tests:helpers",
        "//third_party:accelerator",
    ],
)

# Interpreted on a CPU, and run on real devices under --config=gpu or --config=tpu.
pytest_test(
    name = "backends_test",
    srcs = [
        "kernel_test.py",
        "training_test.py",
    ],
    has_slow = True,
    tags = ["platform"],
    deps = [
        ":platforms",
        "//tests:corpora",
        "//tests/kernels:forests",
    ],
)

pytest_test(
    name = "absent_devices_test",
    srcs = [
        "cudnn_test.py",
        "stored_kernels_test.py",
        "tpu_lowering_test.py",
    ],
    has_slow = True,
    deps = [
        ":platforms",
        "//tests:corpora",
        "//tests/kernels:forests",
    ],
)

pytest_test(
    name = "gpu_compile_test",
    srcs = [
        "gpu_compile_test.py",
        "gpu_step_file_test.py",
    ],
    env = _NO_AUTOTUNING,
    tags = [
        "compile",
        "compile_gpu",
    ],
    deps = [
        ":platforms",
        "//tests:corpora",
        "//tests/kernels:forests",
    ],
)

pytest_test(
    name = "gpu_families_test",
    env = _NO_AUTOTUNING,
    tags = [
        "compile",
        "compile_gpu",
    ],
    deps = [":platforms"],
)

pytest_test(
    name = "gpu_program_test",
    srcs = [
        "gpu_delta_test.py",
        "gpu_experts_test.py",
        "gpu_program_test.py",
    ],
    env = _NO_AUTOTUNING,
    tags = [
        "compile",
        "compile_gpu",
    ],
    deps = [":platforms"],
)

pytest_test(
    name = "triton_compile_test",
    env = {"XLA_FLAGS": ""},
    tags = [
        "compile",
        "compile_gpu",
    ],
    deps = [":platforms"],
)

pytest_test(
    name = "tpu_compile_test",
    env = {"XLA_FLAGS": ""},
    tags = ["compile"],
    deps = [
        ":platforms",
        "//tests:corpora",
        "//tests/kernels:forests",
    ],
)
