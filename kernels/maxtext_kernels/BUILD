cc_binary(
    name = "_native.so",
    # Python's own symbols are found when the module is loaded.
    linkopts = select({
        "@bazel_tools//src/conditions:darwin": ["-Wl,-undefined,dynamic_lookup"],
        "//conditions:default": [],
    }),
    linkshared = True,
    deps = ["//kernels/cpu:ffi"],
)

py_library(
    name = "maxtext_kernels",
    srcs = glob(["**/*.py"]),
    data = [
        "py.typed",
        ":_native.so",
    ],
    imports = [".."],
    visibility = ["//visibility:public"],
    deps = [
        "@pypi//:jax",
        "@pypi//:numpy",
    ],
)
