"""Builds what runs on the instruction model. None of it needs a GPU: `python -m tests.blackwell.build`.

Results are kept in build/model, or $TCGEN_MODEL_CACHE, under the digest of their sources, so that the folder can be
copied to a machine that has an H100. Intermediate files go to build/model_work.
"""

import hashlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tests.blackwell.faults import FAULTS
from tests.blackwell.rewrite import rewrite

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = Path(os.environ.get("TCGEN_MODEL_CACHE") or ROOT / "build/model").resolve()
WORK = ROOT / "build/model_work"
TRITON_K = 512
TRITON_KERNELS = [(sm, block) for sm in (100, 120) for block in (16, 32)]
CUTLASS_KERNELS = {"pair_nvfp4": ("-DPAIR=1", "-DMXFP4=0"), "single_mxfp4": ("-DPAIR=0", "-DMXFP4=1")}

_locks = defaultdict(threading.Lock)


class Unavailable(Exception):
    """A tool is missing, and so is a result that it made earlier."""


@cache
def _setup():
    return runpy.run_path(str(ROOT / "setup.py"))


def nvcc():
    if path := _setup()["find_nvcc"]():
        return path
    raise Unavailable("needs nvcc")


def _run(*command):
    WORK.mkdir(parents=True, exist_ok=True)
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=WORK)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{(result.stdout + result.stderr)[-4000:]}")


def _made(name, sources, make):
    """The file `name`, made by make(path) unless it was made from these files, folders and strings before."""
    digest = hashlib.sha256()
    for source in sources:
        if isinstance(source, str):
            digest.update(source.encode())
            continue
        for file in sorted(source.rglob("*.*")) if source.is_dir() else [source]:
            digest.update(file.read_bytes())
    path, stamp = CACHE / name, CACHE / f"{name}.digest"
    with _locks[name]:
        if not (path.exists() and stamp.exists() and stamp.read_text() == digest.hexdigest()):
            CACHE.mkdir(parents=True, exist_ok=True)
            WORK.mkdir(parents=True, exist_ok=True)
            stamp.unlink(missing_ok=True)
            make(path)
            stamp.write_text(digest.hexdigest())
    return path


def model_ptx():
    source = HERE / "model/instructions.cu"
    command = ["-std=c++20", "-rdc=true", "-ptx", "-arch=sm_90a", source, "-o"]
    return _made("model.ptx", [HERE / "model"], lambda path: _run(nvcc(), *command, path))


def twin(ptx, *entries):
    """The H100's version of a PTX file; of the named kernels only, if there are any."""

    def make(path):
        rewritten = WORK / f"{ptx.stem}.rewritten.ptx"
        rewritten.write_text(rewrite(ptx.read_text(), model_ptx().read_text()))
        options = ["-Xptxas=-O1", *(f"-Xptxas=--entry={entry}" for entry in entries)]
        _run(nvcc(), "-cubin", "-gencode=arch=compute_90a,code=sm_90a", *options, rewritten, "-o", path)

    return _made(f"{ptx.stem}.cubin", [ptx, model_ptx(), HERE / "rewrite.py", *entries], make)


def _link(objects, path, *libraries):
    runtime = HERE / "model/runtime.cpp"
    wrapped = set(re.findall(r"__wrap_(\w+)\(", runtime.read_text()))
    options = [
        "-std=c++20",
        "-O1",
        "-shared",
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        f"-L{Path(nvcc()).parents[1] / 'lib'}",
    ]
    options += ["-Xlinker=-s,--exclude-libs,ALL", *(f"-Xlinker=--wrap={name}" for name in sorted(wrapped))]
    _run(nvcc(), *options, runtime, *objects, *libraries, "-o", path)


def product_library():
    """The product's own objects, by its own build rules, linked to the model's runtime."""

    def make(path):
        setup = _setup()["ninja_file"].__globals__
        gencode = setup["gencode"]

        def targets(source, cards):
            if source.name.split("_")[0] in setup["FAMILY_TARGETS"]:
                flags = gencode(source, cards)
                return flags and [*flags, "--keep"]
            return gencode(source, [90])[:1]

        setup["gencode"] = targets
        try:
            rules = setup["ninja_file"](WORK / "unused.so", nvcc(), [100, 120])
        finally:
            setup["gencode"] = gencode
        (WORK / "build.ninja").write_text(rules)
        objects = re.findall(r"^build (\S+\.o):", rules, re.MULTILINE)
        _run(sys.executable, "-m", "ninja", f"-j{setup['parallel_jobs']()}", *objects)
        for sm in (100, 120):
            shutil.copy(WORK / f"sm{sm}_fp4.ptx", CACHE)
        _link(objects, path, f"-L{setup['package_folders']('torch')[0] / 'lib'}", "-ltorch_cpu")

    return _made("product.so", [ROOT / "csrc", ROOT / "setup.py", HERE / "model"], make)


def shipped_ptx(sm):
    """What the compiler handed to the assembler for the product's object."""
    product_library()
    return CACHE / f"sm{sm}_fp4.ptx"


def compile_to_ptx(source, sm, path):
    options = ["-std=c++20", "-O3", "--expt-relaxed-constexpr", f"-I{ROOT / 'csrc'}"]
    _run(nvcc(), *options, "-ptx", f"-arch=compute_{sm}f", source, "-o", path)


def faulty_twin(name):
    fault = FAULTS[name]
    source = fault.plant((ROOT / f"csrc/gemm/sm{fault.sm}_fp4.cu").read_text())

    def make(path):
        (WORK / f"{name}.cu").write_text(source)
        compile_to_ptx(WORK / f"{name}.cu", fault.sm, path)

    ptx = _made(f"{name}.ptx", [shipped_ptx(fault.sm), source], make)
    # Only the kernel that the fault's plan runs. Its template arguments: the format, then the CTAs or the tile.
    variant = 0 if fault.sm == 120 else 1 if "c1" in fault.plan else 2
    entry = re.search(rf"\.entry (\w+gemm\w+FormatE{int(fault.format == 'mxfp4')}ELi{variant}E\w+)", ptx.read_text())
    return twin(ptx, entry[1])


def triton_ptx(sm, block):
    script = HERE / "witnesses/triton_gemm.py"

    def make(path):
        if not find_spec("triton"):
            raise Unavailable("needs triton")
        _run(sys.executable, script, sm, block, TRITON_K, path)

    return _made(f"triton_{sm}_{block}.ptx", [script, str(TRITON_K)], make)


def cutlass_library(name):
    """CUTLASS's host code, linked to the model's runtime. Its PTX lies beside it."""
    source = HERE / "witnesses/cutlass_gemm.cu"

    def make(path):
        if not (package := find_spec("cutlass_library")):
            raise Unavailable("needs the headers of nvidia-cutlass")
        headers = Path(package.origin).parent / "source"
        (folder := WORK / name).mkdir(exist_ok=True)
        options = ["-std=c++17", "-O1", "-DNDEBUG", "--expt-relaxed-constexpr", "-w", "-Xcompiler=-fPIC"]
        options += [f"-I{headers / 'include'}", f"-I{headers / 'tools/util/include'}", *CUTLASS_KERNELS[name]]
        options += ["-gencode=arch=compute_100a,code=compute_100a", "--keep", f"--keep-dir={folder}"]
        _run(nvcc(), *options, "-c", source, "-o", path)
        shutil.copy(folder / "cutlass_gemm.ptx", path.with_suffix(".ptx"))

    compiled = _made(f"cutlass_{name}.o", [source, *CUTLASS_KERNELS[name]], make)
    return _made(f"cutlass_{name}.so", [compiled, HERE / "model"], lambda path: _link([compiled], path))


def cutlass_twin(name):
    return twin(cutlass_library(name).with_suffix(".ptx"))


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(cutlass_twin, name) for name in CUTLASS_KERNELS]
        jobs += [pool.submit(lambda sm: twin(shipped_ptx(sm)), sm) for sm in (100, 120)]
        jobs += [pool.submit(lambda key: twin(triton_ptx(*key)), key) for key in TRITON_KERNELS]
        jobs += [pool.submit(faulty_twin, name) for name in FAULTS]
        for job in jobs:
            try:
                print(job.result())
            except Unavailable as reason:
                print(f"skipped: {reason}")
