"""Builds custom_ops/ into one library of Paddle custom ops. Metadata is in pyproject.toml."""

import os
import platform
import shlex
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = "custom_ops/cpu/kernels/kernels.cc"
# Contraction is off so that only an explicit fma() fuses: a row's bits must not depend on how the
# compiler treated the tile that held it.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = [f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni", "bf16")]
X86_VARIANTS = {"avx2": AVX2_FLAGS, "avx512": AVX2_FLAGS + AVX512_FLAGS}


def find_compiler() -> list[str]:
    named = os.environ.get("CXX")
    for candidate in [named] if named else [sysconfig.get_config_var("CXX"), "c++", "clang++"]:
        command = shlex.split(candidate or "")
        if command and shutil.which(command[0]):
            return command
    sys.exit(
        f"error: fastdeploy-mtp compiles its kernels, but no C++ compiler was found"
        f"{f' at CXX={named}' if named else ''}. Install GCC 11 or later (Debian, Ubuntu: "
        "`apt install g++`; Fedora: `dnf install gcc-c++`), or set CXX to one."
    )


class BuildOps(build_ext):
    """Paddle's own build command cannot give one source several sets of flags."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        compiler = find_compiler()
        import paddle

        include = paddle.sysconfig.get_include()
        paddle_flags = [
            f"-isystem{include}",
            f"-isystem{include}/third_party",
            "-DPADDLE_WITH_CUSTOM_KERNEL",
            "-D_GLIBCXX_USE_CXX11_ABI=1",
            f'-DFDMTP_PADDLE_VERSION="{paddle.__version__}"',
        ]
        units = [(Path(source).stem, source, paddle_flags) for source in ext.sources]
        if platform.machine() == "x86_64":
            for isa, flags in X86_VARIANTS.items():
                units.append((f"kernels_{isa}", KERNELS, [f"-DFDMTP_ISA_{isa.upper()}", *flags]))

        def compile_unit(unit: tuple[str, str, list[str]]) -> str:
            name, source, flags = unit
            target = os.path.join(self.build_temp, f"{name}.o")
            extra = shlex.split(os.environ.get("CXXFLAGS", ""))
            self.spawn([*compiler, *FLAGS, "-fPIC", *flags, *extra, "-c", source, "-o", target])
            return target

        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        os.makedirs(self.build_temp, exist_ok=True)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            objects = list(pool.map(compile_unit, units))
        # Paddle is loaded first, so its libraries need no run-time search path.
        core = [f"-L{Path(paddle.__file__).parent / 'base'}", "-l:libpaddle.so"]
        self.spawn([*compiler, "-shared", "-pthread", *objects, *core, "-o", str(library)])


setup(
    ext_modules=[
        Extension(
            "fastdeploy_mtp._custom_ops",
            sources=sorted(str(path) for path in Path("custom_ops").rglob("*.cc")),
        )
    ],
    cmdclass={"build_ext": BuildOps},
)
