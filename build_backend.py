"""setuptools, which also puts the kernels' machine code into a wheel. An editable install builds none."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

# The compiler, and what the modules with kernels import.
_NEEDED = {"llvmlite", "numba", "numpy", "psutil", "pyarrow", "pydantic", "tokenizers", "typing-extensions", "xxhash"}


def get_requires_for_build_wheel(config_settings: dict[str, str] | None = None) -> list[str]:
    dependencies = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    needed = [line for line in dependencies if re.split(r"[^\w-]", line)[0] in _NEEDED]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *needed]


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        folder = Path(self.build_lib, "tokenmill/core/kernels/built")
        folder.mkdir(exist_ok=True)
        search_path = os.pathsep.join(filter(None, [os.path.abspath(self.build_lib), os.environ.get("PYTHONPATH")]))
        variables = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        variables |= {"PYTHONPATH": search_path, "PYTHONDONTWRITEBYTECODE": "1"}
        # pip shows nothing of a build that succeeds. The log also keeps an otherwise empty folder in the wheel.
        with open(folder / "build.log", "wb") as log:
            command = [sys.executable, "-P", "-m", "tokenmill", "warm"]
            status = subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, stderr=log).returncode
        if status:
            cause = (folder / "build.log").read_text(errors="replace")
            self.warn(f"Some kernels will be compiled when they are first used, or by `tokenmill warm`.\n{cause}")


class WheelForThisPlatform(bdist_wheel):
    """The machine code is for one system and one version of Python."""

    def finalize_options(self) -> None:
        self.distribution.has_ext_modules = lambda: True
        super().finalize_options()
