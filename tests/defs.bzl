"""Pytest files as Bazel tests."""

def pytest_test(name, srcs = None, deps = [], data = [], tags = [], env = {}, has_slow = False, **kwargs):
    """Runs pytest files in one process, where they share JAX's start-up and compiled programs.

    Args:
      name: of the target.
      srcs: the files. NAME.py by default.
      deps: of all of them.
      data: files that they read.
      tags: of the target.
      env: its environment variables.
      has_slow: some tests are marked `slow`. Those go to NAME_slow, which --config=slow runs.
      **kwargs: for `py_test`.
    """
    srcs = srcs or [name + ".py"]
    targets = {name: (tags, {})}
    if has_slow:
        targets = {
            name: (tags, {"PYTEST_ADDOPTS": "-m 'not slow'"}),
            name + "_slow": (tags + ["slow"], {"PYTEST_ADDOPTS": "-m slow"}),
        }
    for target, (own_tags, own_env) in targets.items():
        native.py_test(
            name = target,
            srcs = srcs + ["//tests:run_pytest.py"],
            main = "//tests:run_pytest.py",
            args = ["$(rootpath %s)" % src for src in srcs],
            data = data + ["//:pyproject.toml"],
            deps = deps + ["//tests:conftest"],
            env = env | own_env,
            size = "large",
            tags = own_tags,
            **kwargs
        )
