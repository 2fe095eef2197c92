"""Builds the C++ kernel for pip. The rest is in pyproject.toml."""

import importlib.util
import os
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

MODULE = "maxtext_kernels._native"
PREBUILT = os.environ.get("MAXTEXT_PREBUILT_KERNEL")  # By Bazel, for //:wheel.


class CopyPrebuilt(build_ext):
    def build_extension(self, ext: Extension) -> None:
        path = Path(self.get_ext_fullpath(ext.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(PREBUILT, str(path), preserve_mode=False)


def from_source() -> Extension:
    from pybind11.setup_helpers import ParallelCompile, Pybind11Extension

    ParallelCompile().install()
    jaxlib = Path(importlib.util.find_spec("jaxlib").submodule_search_locations[0])
    return Pybind11Extension(
        MODULE,
        sorted(glob("kernels/cpu/*.cc")),
        depends=sorted(glob("kernels/cpu/*.h")),
        include_dirs=[".", str(jaxlib / "include")],
        cxx_std=17,
        # Keep these equal to the flags in kernels/cpu/BUILD.
        extra_compile_args=["-O3", "-ffp-contract=fast", "-pthread"],
        extra_link_args=["-pthread"],
    )


setup(
    ext_modules=[Extension(MODULE, []) if PREBUILT else from_source()],
    cmdclass={"build_ext": CopyPrebuilt if PREBUILT else build_ext},
    # The default, build/, is the same name as BUILD where case does not count.
    options={"build": {"build_base": ".build"}},
)
