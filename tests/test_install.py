"""What the build and the import say when the machine lacks something, and how the build fits itself to the machine."""

import importlib.util
import os
import subprocess
import sys
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import pytest


@pytest.fixture
def setup(tmp_path, monkeypatch):
    """setup.py on a machine whose only programs are those that `program` makes."""
    spec = importlib.util.spec_from_file_location("setup", Path(__file__).parents[1] / "setup.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    for name in ("CXX", "MAX_JOBS", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(module, "package_folders", lambda name: [tmp_path] * (name == "torch"))
    monkeypatch.setattr(module, "distributions", lambda name: [])
    return module


@pytest.fixture
def program(tmp_path):
    def make(name, script):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return make


def test_a_missing_or_old_compiler_is_named_with_the_fix(setup, program):
    with pytest.raises(SystemExit, match=r"c\+\+ was not found. Install g\+\+ 11"):
        setup.find_compiler()
    program("c++", "exit 1")
    with pytest.raises(SystemExit, match=r"c\+\+ is not one. Install g\+\+ 11"):
        setup.find_compiler()


def test_nvcc_uses_the_compiler_that_was_named(setup, program, monkeypatch):
    program("ccache", "true"), program("g++-13", "true")
    monkeypatch.setenv("CXX", "ccache g++-13 -pipe")
    assert "nvcc -ccbin=g++-13 " in setup.ninja_file(Path("lib.so"), "/cuda/bin/nvcc", [90])


def test_an_old_driver_stops_the_build_unless_it_is_for_another_machine(setup, program, monkeypatch):
    program("nvidia-smi", "echo '8.9, 570.124.06'")
    with pytest.raises(SystemExit, match=r"driver 580 or newer, and this one is 570\. Update"):
        setup.choose_cards(None)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0a;12.0+PTX")
    assert setup.choose_cards(None) == [90, 120]


def test_nvcc_comes_from_pypi_when_a_card_needs_it(setup, program, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["setup.py", "egg_info"])
    assert setup.missing_tools() == []
    program("nvidia-smi", "echo '12.0, 580.65.06'; echo '8.6, 580.65.06'")
    assert setup.choose_cards(None) == [86, 120]
    for release, is_missing in (("12.8", True), ("13.0", False)):
        program("nvcc", f"echo 'Cuda compilation tools, release {release}'")
        assert ("nvidia-cuda-nvcc==13.0.*" in setup.missing_tools()) == is_missing


def test_nvcc_from_pypi_is_matched_with_the_runtime_that_torch_brought(setup, program, monkeypatch, tmp_path):
    def install_runtime(folder, version):
        (info := tmp_path / folder / f"nvidia_cuda_runtime-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: nvidia-cuda-runtime\nVersion: {version}\n")

    folders = [str(tmp_path / name) for name in ("with_nvcc", "with_torch")]
    monkeypatch.setattr(setup, "distributions", partial(distributions, path=folders))
    install_runtime("with_torch", "13.2.51")
    assert {requirement.partition("==")[2] for requirement in setup.nvcc_requirements()} == {"13.2.*"}
    install_runtime("with_nvcc", "13.5.1")
    program("c++", "true"), program(nvcc := "with_nvcc/nvidia/cu13/bin/nvcc", "echo release 13.2")
    assert f"-I{folders[1]}/nvidia/cu13/include" in setup.ninja_file(Path("lib.so"), str(tmp_path / nvcc), [90])


def test_many_cores_and_little_memory_start_few_compilers(setup, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(256))
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 18)  # 64 GB
    monkeypatch.setattr(setup, "CONTAINER_MEMORY", tmp_path / "memory.max")
    for limit, jobs in (("max", 21), (7 << 30, 2), (1 << 30, 1)):
        setup.CONTAINER_MEMORY.write_text(f"{limit}\n")
        assert setup.parallel_jobs() == jobs


def test_a_library_that_does_not_load_says_what_to_do(tmp_path):
    (library := tmp_path / "_C.abi3.so").write_text("not a library")
    environment = os.environ | {"TCGEN_OPS_LIBRARY": str(library)}
    result = subprocess.run([sys.executable, "-c", "import tcgen_ops"], env=environment, capture_output=True, text=True)
    assert "ImportError: tcgen_ops cannot load its native library" in result.stderr and "pip install" in result.stderr
