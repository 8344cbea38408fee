"""Builds custom_ops/ into one library of Paddle custom ops. Most metadata is in pyproject.toml."""

import os
import platform
import re
import shlex
import shutil
import site
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = "custom_ops/cpu/kernels/kernels.cc"
# Contraction is off so that only an explicit fma() fuses: a row's bits must not depend on how the
# compiler treated the tile that held it.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = AVX2_FLAGS + [f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")]
X86_VARIANTS = {
    "avx2": AVX2_FLAGS,
    "avx512_bw": AVX512_FLAGS,
    "avx512_vnni": [*AVX512_FLAGS, "-mavx512vnni"],
    "avx512": [*AVX512_FLAGS, "-mavx512vnni", "-mavx512bf16"],
}
ARM_VARIANTS = {
    "neon_dotprod": ["-march=armv8.2-a+dotprod"],
    "neon_i8mm": ["-march=armv8.2-a+dotprod+i8mm+bf16"],
}
VARIANTS = {"x86_64": X86_VARIANTS, "aarch64": ARM_VARIANTS}
CUDA_OPS = "custom_ops/cuda/launch.cu"
CUDA_BINDINGS = ["cuda_ops", "update_attn_mask_offsets"]
# Later GPUs compile the PTX.
CUDA_FLAGS = [
    "-std=c++17",
    "-O3",
    "-fmad=false",
    "-Xcompiler=-fPIC",
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]
CPU_PADDLE, GPU_PADDLE, XPU_PADDLE = "paddlepaddle", "paddlepaddle-gpu", "paddlepaddle-xpu"
GPU_REQUIREMENTS = ["triton>=3.9,<3.10", "cuda-bindings>=12.8,<14"]  # also the `cuda` extra


class Paddle(NamedTuple):
    package: str
    folder: Path

    @property
    def version(self) -> str:
        text = (self.folder / "version/__init__.py").read_text()
        return re.findall(r"^full_version *= *'(.+)'", text, re.MULTILINE)[0]


def find_paddle() -> Paddle:
    """A device's build shares its files' names with the CPU's, so it must never gain that one.

    pip's isolated build hides the user's packages from imports, so their folders are searched too.
    """
    folders = [*sys.path, *site.getsitepackages()]
    if sys.prefix == sys.base_prefix:
        folders.append(site.getusersitepackages())
    for package in (GPU_PADDLE, XPU_PADDLE, CPU_PADDLE):
        for installed in metadata.distributions(name=package, path=folders):
            return Paddle(package, Path(str(installed.locate_file("paddle"))))
    sys.exit("error: install Paddle first, or build without --no-build-isolation.")


def requirements(paddle: Paddle) -> list[str]:
    lines = Path("requirements.txt").read_text().splitlines()
    common = [name for line in lines if (name := line.partition("#")[0].strip())]
    on_gpu = GPU_REQUIREMENTS if paddle.package == GPU_PADDLE else []
    oldest = "3.3" if paddle.package == XPU_PADDLE else "3.2.2"
    return [f"{paddle.package}>={oldest},<3.4", *common, *on_gpu]


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    for candidate in [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]:
        if found := shutil.which(candidate):
            return found
    sys.exit(
        f"error: {GPU_PADDLE} is installed, so fastdeploy-mtp compiles CUDA ops, but nvcc was not "
        f"found{f' in CUDA_HOME={home}' if home else ''}. Install the CUDA toolkit of Paddle's "
        "CUDA version, and put nvcc on PATH or set CUDA_HOME."
    )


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
        nvcc = find_nvcc() if PADDLE.package == GPU_PADDLE else None
        cxx = [*compiler, *FLAGS, "-fPIC", *shlex.split(os.environ.get("CXXFLAGS", ""))]
        paddle_flags = [
            f"-isystem{PADDLE.folder}/include",
            f"-isystem{PADDLE.folder}/include/third_party",
            "-DPADDLE_WITH_CUSTOM_KERNEL",
            "-D_GLIBCXX_USE_CXX11_ABI=1",
            f'-DFDMTP_PADDLE_VERSION="{PADDLE.version}"',
        ]
        # Only the bindings see Paddle, so a compiler cache keeps the rest across its versions.
        commands = {
            source.stem: [*cxx, *paddle_flags * (source.parent.name == "bindings"), str(source)]
            for source in map(Path, ext.sources)
        }
        for isa, flags in VARIANTS.get(platform.machine(), {}).items():
            commands[f"kernels_{isa}"] = [*cxx, f"-DFDMTP_ISA_{isa.upper()}", *flags, KERNELS]
        if nvcc:
            commands["launch"] = [nvcc, *CUDA_FLAGS, CUDA_OPS]
            # Paddle's GPU headers include Thrust, which nvcc compiles only as CUDA.
            flags = [each.replace("-isystem", "-isystem=") for each in paddle_flags]
            flags += ["-x=cu", "-std=c++17", "-O3", "-Xcompiler=-fPIC", "-DPADDLE_WITH_CUDA"]
            for name in CUDA_BINDINGS:
                commands[name] = [nvcc, *flags, f"custom_ops/bindings/{name}.cc"]

        def compile_unit(name: str) -> str:
            target = os.path.join(self.build_temp, f"{name}.o")
            self.spawn([*commands[name], "-c", "-o", target])
            return target

        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        os.makedirs(self.build_temp, exist_ok=True)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            objects = list(pool.map(compile_unit, commands))
        # Paddle is loaded first, so its libraries need no run-time search path.
        core = [f"-L{PADDLE.folder / 'base'}", "-l:libpaddle.so"]
        linker = [nvcc, "-Xcompiler=-pthread"] if nvcc else [*compiler, "-pthread"]
        self.spawn([*linker, "-shared", *objects, *core, "-o", str(library)])


PADDLE = find_paddle()
setup(
    install_requires=requirements(PADDLE),
    ext_modules=[
        Extension(
            "fastdeploy_mtp._custom_ops",
            sources=sorted(str(path) for path in Path("custom_ops").rglob("*.cc")),
        )
    ],
    cmdclass={"build_ext": BuildOps},
)
