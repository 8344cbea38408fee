"""What can be compiled for a GPU without one, and installing beside a device's Paddle."""

import email
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

from tests.support import ROOT, quick_only

# sm_86 runs sm_80's kernels, with less shared memory than it has.
SHARED_BYTES = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}


@pytest.mark.parametrize("architecture", quick_only([90, 89, 80], every=3))
def test_every_triton_kernel_compiles(architecture):
    pytest.importorskip("triton", reason="Triton is not installed; it has wheels only for Linux")
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.backends.cuda_compiler", str(architecture)],
        cwd=ROOT,
        env={**os.environ, "TRITON_INTERPRET": "0"},
    )
    kernels = [json.loads(line) for line in output.splitlines()]
    sources = "".join(path.read_text() for path in (ROOT / "backends/cuda/kernels").glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", sources, re.MULTILINE))
    assert {kernel["name"] for kernel in kernels} == launched
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[architecture] and kernel["spilled"] <= 256, kernel
        if kernel["name"] in ("_multiply", "_attend"):
            assert kernel["products"] and kernel["prefetches"], kernel
    # Batch invariance rests on every tile using one family of instructions.
    products = [
        each for kernel in kernels if kernel["name"] == "_multiply" for each in kernel["products"]
    ]
    assert len({each.split(".")[0] for each in products}) == 1


def beside(package, folder):
    """A copy of the source, and an environment in which this Paddle has a device build's name."""
    info = folder / f"site/{package.replace('-', '_')}-{paddle.__version__}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {package}\nVersion: {paddle.__version__}\n"
    )
    (folder / "site/paddle").symlink_to(Path(paddle.__file__).parent)
    shutil.copytree(
        ROOT,
        folder / "source",
        ignore=shutil.ignore_patterns(".*", "heads", "*.so", "*.egg-info", "build"),
    )
    return {"cwd": folder / "source", "env": {**os.environ, "PYTHONPATH": str(folder / "site")}}


@pytest.mark.parametrize("package", ["paddlepaddle-gpu", "paddlepaddle-xpu"])
def test_a_device_build_is_never_joined_by_the_cpu_wheel(tmp_path, package):
    subprocess.run(
        [sys.executable, "setup.py", "-q", "egg_info"], check=True, **beside(package, tmp_path)
    )
    info = (tmp_path / "source/fastdeploy_mtp.egg-info/PKG-INFO").read_text()
    needs = [
        each
        for each in email.message_from_string(info).get_all("Requires-Dist")
        if "extra" not in each
    ]
    assert [each.split("<")[0] for each in needs if "paddle" in each] == [package]
    assert any(each.startswith("triton") for each in needs) == package.endswith("gpu")
    assert 'cuda-bindings<14,>=12.8; extra == "cuda"' in info  # CUDA 13's Paddle needs 13.


@pytest.mark.slow
def test_the_cuda_ops_and_their_bindings_build(tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not on PATH")
    options = beside("paddlepaddle-gpu", tmp_path)
    # The CPU ops are built for every other test.
    for source in (tmp_path / "source/custom_ops").rglob("*.cc"):
        if "PADDLE_WITH_CUDA" not in source.read_text():
            source.write_text("")
    subprocess.run(
        [sys.executable, "setup.py", "-q", "build_ext", "--inplace"], check=True, **options
    )
    library = tmp_path / "source/fastdeploy_mtp/_custom_ops.so"
    symbols = subprocess.check_output(["nm", "-DC", library], text=True)
    assert "T fdmtp_launch_write_c8" in symbols and "U fdmtp_launch" not in symbols
    assert "U paddle::Tensor::stream()" in symbols
    assert all(f"sm_{each}".encode() in library.read_bytes() for each in (80, 90))


def test_a_gpu_build_without_nvcc_says_so(tmp_path):
    options = beside("paddlepaddle-gpu", tmp_path)
    options["env"]["CUDA_HOME"] = str(tmp_path)
    result = subprocess.run(
        [sys.executable, "setup.py", "-q", "build_ext"], capture_output=True, text=True, **options
    )
    assert result.returncode and "nvcc was not found in CUDA_HOME" in result.stderr
