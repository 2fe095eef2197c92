load("//tests:defs.bzl", "pytest_test")

# tests/peers/lm_eval_test.py has the tasks, as they need lm-eval.
pytest_test(
    name = "evaluation_test",
    srcs = glob(["*_test.py"]),
    has_slow = True,
    deps = [
        "//tests:helpers",
        "//tests:huggingface",
    ],
)
