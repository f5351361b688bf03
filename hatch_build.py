"""Compile the CPU kernels into the wheel, with the C compiler that the `ziglang` package holds."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROCESSORS = {"avx2": "x86_64_v3", "avx512": "x86_64_v4", "bfloat16": "x86_64_v4+avx512bf16"}
FLAGS = "-O3 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -Wall -shared -s"


class Kernels(BuildHookInterface):
    """They go beside the package, so that an editable install finds them as any other does."""

    def initialize(self, version, build_data):
        self._folder = tempfile.TemporaryDirectory()
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return
        build_data["tag"] = "py3-none-manylinux_2_28_x86_64"
        build_data["pure_python"] = False
        sources = sorted(Path(self.root, "kernels").glob("*.c"))
        for name, processor in PROCESSORS.items():
            library = Path(self._folder.name, f"{name}.so")
            compiler = [sys.executable, "-m", "ziglang", "cc", "--target=x86_64-linux-gnu.2.28"]
            options = [f"-mcpu={processor}", *FLAGS.split()]
            subprocess.run([*compiler, *options, *sources, "-o", library], check=True)
            build_data["force_include"][str(library)] = f"ratoon_kernels/{library.name}"

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()
