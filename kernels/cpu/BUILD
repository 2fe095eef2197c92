# Keep these equal to the flags in setup.py.
COPTS = [
    "-O3",
    "-ffp-contract=fast",
    "-fvisibility=hidden",
]

cc_library(
    name = "kernels",
    srcs = glob(
        [
            "*.cc",
            "*-inl.h",
        ],
        exclude = ["ffi_*.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = [
            "*-inl.h",
            "ffi.h",
            "handlers.h",
        ],
    ),
    copts = COPTS,
    linkopts = ["-pthread"],
    linkstatic = True,
    visibility = [
        "//benchmarks:__pkg__",
        "//tests/kernels:__pkg__",
    ],
)

cc_library(
    name = "ffi",
    srcs = glob(["ffi_*.cc"]) + [
        "ffi.h",
        "handlers.h",
    ],
    copts = ["-fvisibility=hidden"],
    visibility = ["//kernels/maxtext_kernels:__pkg__"],
    deps = [
        ":kernels",
        "@headers//:pybind11",
        "@headers//:xla_ffi",
    ],
    alwayslink = True,
)
