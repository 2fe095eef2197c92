#Keep these equal to the flags in setup.py.
COPTS =
    [
      "-O3",
      "-ffp-contract=fast",
      "-fvisibility=hidden",
    ]

    cc_library(name = "kernels",
               srcs =
                   [
                     "attention.cc",
                     "matmul.cc",
                     "pass.cc",
                     "schedule.cc",
                   ] +
                   glob([
                     "*-inl.h",
                     "isa_*.cc",
                   ]),
               hdrs =
                   [
                     "attention.h",
                     "matmul.h",
                     "pass.h",
                     "problem.h",
                     "schedule.h",
                     "task.h",
                   ],
               copts = COPTS, linkopts = ["-pthread"], linkstatic = True,
               visibility =
                   [
                     "//benchmarks:__pkg__",
                     "//tests/kernels:__pkg__",
                   ], )

        cc_library(name = "ffi",
                   srcs = glob(["ffi_*.cc"]) +
                          [
                            "ffi.h",
                            "handlers.h",
                          ],
                   copts = ["-fvisibility=hidden"],
                   visibility = ["//kernels/maxtext_kernels:__pkg__"],
                   deps =
                       [
                         ":kernels",
                         "@headers//:pybind11",
                         "@headers//:xla_ffi",
                       ],
                   alwayslink = True, )
