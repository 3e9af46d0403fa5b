"""setuptools, which also compiles the kernels and the report's templates into a wheel. An editable install does not."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import BinaryIO

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

# The compilers, and what the modules with kernels import.
_NEEDED = {"jinja2", "llvmlite", "numba", "numpy", "psutil", "pyarrow", "pydantic", "tokenizers", "xxhash"}
_WITH_BUILT_FOLDERS = ("core/kernels", "output/report")
_BUILD_TEMPLATES = "from tokenmill.output.report.html_pages import build_templates; build_templates()"


def get_requires_for_build_wheel(config_settings: dict[str, str] | None = None) -> list[str]:
    dependencies = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    needed = [line for line in dependencies if re.split(r"[^\w-]", line)[0] in _NEEDED]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *needed]


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        kernels, templates = (Path(self.build_lib, "tokenmill", part, "built") for part in _WITH_BUILT_FOLDERS)
        for folder in (kernels, templates):
            shutil.rmtree(folder, ignore_errors=True)  # of an earlier build
        kernels.mkdir()
        # pip shows nothing of a build that succeeds. The log also keeps an otherwise empty folder in the wheel.
        with open(kernels / "build.log", "wb") as log:
            if not self._python(log, "-m", "tokenmill", "warm"):
                self.warn(f"Some kernels will be compiled when they are first used. {log.name} says why.")
            if not self._python(log, "-c", _BUILD_TEMPLATES):
                shutil.rmtree(templates, ignore_errors=True)

    def _python(self, log: BinaryIO, *words: str) -> bool:
        """Runs the package that is being built."""
        search_path = os.pathsep.join(filter(None, [os.path.abspath(self.build_lib), os.environ.get("PYTHONPATH")]))
        variables = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        variables |= {"PYTHONPATH": search_path, "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, "-P", *words]
        return subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, stderr=log).returncode == 0


class WheelForThisPlatform(bdist_wheel):
    """The machine code is for one system and one version of Python."""

    def finalize_options(self) -> None:
        self.distribution.has_ext_modules = lambda: True
        super().finalize_options()
