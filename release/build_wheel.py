"""Builds the wheel for wheel.bzl. Usage: build_wheel FOLDER PATH_IN_PROJECT=FILE ...

setuptools packs the files, so the metadata has one source. auditwheel then says which Linux systems
can load the kernel, and the wheel is tagged for those.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def main(folder: str, *pairs: str) -> None:
    output = Path(folder).absolute()
    with tempfile.TemporaryDirectory() as project:
        for name, _, file in (pair.partition("=") for pair in pairs):
            Path(project, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, Path(project, name))
        (kernel,) = Path(project).rglob("*.so")
        # The earliest date that a zip file can hold makes the bytes repeatable.
        variables = {"MAXTEXT_PREBUILT_KERNEL": str(kernel), "SOURCE_DATE_EPOCH": "315532800"}
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))

        def python(*arguments: object) -> str:
            command = [sys.executable, *map(str, arguments)]
            return subprocess.check_output(
                command, cwd=project, env=os.environ | variables, text=True
            )

        python("-c", "import sys, setuptools.build_meta as m; m.build_wheel(sys.argv[1])", output)
        if sys.platform == "linux":
            (wheel,) = output.glob("*.whl")
            tag = json.loads(python("-m", "auditwheel", "show", "--json", wheel))["overall_tag"]
            if not tag.startswith("manylinux"):
                sys.exit(f"auditwheel allows only {tag}: the kernel needs this machine's libraries")
            python("-m", "wheel", "tags", "--remove", "--platform-tag", tag, wheel)


if __name__ == "__main__":
    main(*sys.argv[1:])
