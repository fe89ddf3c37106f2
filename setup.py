"""Builds the native library with ninja, giving each CUDA file the targets that its name asks for."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
SOURCES = sorted(path for path in (ROOT / "csrc").rglob("*") if path.suffix in (".cpp", ".cu"))
ALL_CARDS = "7.5 8.0 8.9 9.0 10.0 11.0 12.0"
# A file named after a family holds instructions that only these targets have.
FAMILY_TARGETS = {
    "sm90": {90: "90a"},
    "sm100": {100: "100f", 103: "100f", 110: "110f"},
    "sm120": {120: "120f", 121: "120f"},
}
TORCH_2_10 = "0x020a000000000000"
# Not the extras of cuda-toolkit: torch brings that package, and pip then takes its extras for installed.
NVCC_PACKAGES = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-cccl", "nvidia-cuda-runtime")
LEAST_DRIVER = 580
JOB_MEMORY_BYTES = 3 << 30
CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")
CPU_ALONE = "TORCH_CUDA_ARCH_LIST=none builds for the CPU alone."


def package_folders(name: str) -> list[Path]:
    spec = find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or []] if spec else []


def release(nvcc: str) -> str:
    found = re.search(r"release (\d+\.\d+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout)
    return found[1] if found else "0.0"


def runtimes_from_pypi() -> dict[str, str]:
    """Their folders by release. pip's build environment may hold two: torch's, and the newest beside nvcc."""
    found = (each for each in distributions(name="nvidia-cuda-runtime") if each.version.startswith("13."))
    return {".".join(each.version.split(".")[:2]): str(each.locate_file("nvidia/cu13")) for each in found}


def nvcc_requirements() -> list[str]:
    """Of the release that torch brought, if any: pip refuses to replace a package in its build environment."""
    return [f"{name}=={next(iter(runtimes_from_pypi()), '13.0')}.*" for name in NVCC_PACKAGES]


def find_nvcc() -> str | None:
    from_pypi = [str(folder / "cu13/bin/nvcc") for folder in package_folders("nvidia")]
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    found = filter(None, map(shutil.which, [f"{home}/bin/nvcc", "nvcc", *from_pypi]))
    return next((nvcc for nvcc in found if float(release(nvcc)) >= 13), None)


def find_compiler() -> list[str]:
    cxx = shlex.split(os.environ.get("CXX") or "c++")
    fix = "Install g++ 11 or newer (`apt install g++`, `dnf install gcc-c++`), or name one in CXX."
    if not shutil.which(cxx[0]):
        sys.exit(f"Building tcgen_ops needs a C++20 compiler, and {cxx[0]} was not found. {fix}")
    probe = b"#include <bit>\nint bits = std::bit_cast<int>(1.0f);"
    if subprocess.run([*cxx, "-std=c++20", "-fsyntax-only", "-xc++", "-"], input=probe).returncode:
        sys.exit(f"Building tcgen_ops needs a C++20 compiler, and {shlex.join(cxx)} is not one. {fix}")
    return cxx


def cards_present() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    found = re.findall(r"^(\d+\.\d), (\d+)\.", subprocess.run(query, capture_output=True, text=True).stdout, re.M)
    if found and int(driver := found[0][1]) < LEAST_DRIVER:
        sys.exit(
            f"tcgen_ops needs NVIDIA driver {LEAST_DRIVER} or newer, and this one is {driver}. Update it. {CPU_ALONE}"
        )
    return " ".join(card for card, _ in found)


def choose_cards(nvcc: str | None) -> list[int]:
    """The compute capabilities to build for, as 90 for 9.0; none means the CPU part alone."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or cards_present() or (ALL_CARDS if nvcc else "none")
    if wanted == "none":
        return []
    cards = set()
    for name in wanted.replace(";", " ").split():
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", name)):
            sys.exit(f"TORCH_CUDA_ARCH_LIST: {name!r} is not a compute capability such as 9.0, nor 'none'")
        cards.add(int(match[1] + match[2]))
    if max(cards) < 75:
        sys.exit(f"tcgen_ops needs compute capability 7.5 or newer. {CPU_ALONE}")
    return sorted(card for card in cards if card >= 75)


def gencode(source: Path, cards: list[int]) -> list[str]:
    """The target flags of one CUDA file; empty if no chosen card runs it."""
    family = FAMILY_TARGETS.get(source.name.split("_")[0])
    targets = sorted({family[card] for card in cards if card in family}) if family else list(map(str, cards))
    flags = [f"-gencode=arch=compute_{target},code=sm_{target}" for target in targets]
    if targets and family is None:
        # PTX serves the cards that were left out or came later.
        portable = {min(80, cards[0]), cards[-1]}
        flags += [f"-gencode=arch=compute_{card},code=compute_{card}" for card in sorted(portable)]
    return flags


def ninja_file(library: Path, nvcc: str | None, cards: list[int]) -> str:
    def quoted(*words: object) -> str:
        return shlex.join(map(str, words)).replace("$", "$$")

    def escaped(path: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(path))

    torch = package_folders("torch")[0]
    cxx = find_compiler()
    # CXX may begin with a launcher, such as ccache, and end with options.
    cuda = [nvcc, f"-ccbin={[word for word in cxx if shutil.which(word)][-1]}"]
    if cards and nvcc and nvcc.endswith("nvidia/cu13/bin/nvcc"):
        runtime = runtimes_from_pypi().get(release(nvcc), Path(nvcc).parents[1])
        cuda += [f"-I{runtime}/include", f"-L{runtime}/lib"]
    common = ["-std=c++20", "-O3", f"-I{ROOT / 'csrc'}"]
    # Contracted multiply-adds would change the bits of results that the reference defines.
    host = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-trapping-math", "-Wall"]
    built = {target for family in FAMILY_TARGETS.values() for card, target in family.items() if card in cards}
    defines = [f"-DTCGEN_WITH_SM{target.rstrip('af')}" for target in sorted(built)]
    defines += ["-DTCGEN_WITH_CUDA"] * bool(cards)
    binding = [*defines, f"-DTORCH_TARGET_VERSION={TORCH_2_10}", "-isystem", torch / "include"]
    binding.append(f'-DTCGEN_CARDS="{" ".join(map(str, cards))}"')
    link = ["-shared", f"-L{torch / 'lib'}", "-ltorch_cpu"]
    if cards and nvcc:
        link += ["-Xlinker=--exclude-libs,ALL", f"-L{Path(nvcc).parents[1] / 'lib'}"]
    depfile = "-MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc"
    lines = [
        f"rule cpp\n  command = {quoted(*cxx, *common, *host)} $flags {depfile}",
        f"rule cu\n  command = {quoted(*cuda, *common, '-Xcompiler=' + ','.join(host[:3]))} $flags {depfile}",
        f"rule link\n  command = {quoted(*cuda if cards else cxx)} $in {quoted(*link)} -o $out",
    ]
    objects = []
    for source in SOURCES:
        if source.suffix == ".cu":
            if not (flags := gencode(source, cards)):
                continue
            flags += ["--expt-relaxed-constexpr", "-Xfatbin=-compress-all", "-diag-suppress=177"]
            flags += defines * (source.parent.name == "dispatch")
        else:
            flags = list(map(str, binding)) * (source.parent.name == "bindings")
        objects.append(f"{source.parent.name}_{source.name}.o")
        lines.append(f"build {objects[-1]}: {source.suffix[1:]} {escaped(source)}\n  flags = {quoted(*flags)}")
    return "\n".join([*lines, f"build {escaped(library)}: link {' '.join(objects)}", ""])


def parallel_jobs() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if CONTAINER_MEMORY.exists() and (limit := CONTAINER_MEMORY.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    return int(os.environ.get("MAX_JOBS") or max(1, min(len(os.sched_getaffinity(0)), memory // JOB_MEMORY_BYTES)))


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        nvcc = find_nvcc()
        cards = choose_cards(nvcc)
        if cards and nvcc is None:
            fix = f"Set CUDA_HOME, or run `pip install {shlex.join(nvcc_requirements())}`."
            sys.exit(f"Building tcgen_ops for a GPU needs nvcc 13. {fix} {CPU_ALONE}")
        described = ", ".join(f"sm_{card}" for card in cards)
        print(f"tcgen_ops: building for the CPU{' and ' + described if cards else ' alone'}", file=sys.stderr)
        # A folder for each set of targets keeps switching between them incremental.
        folder = ROOT / "build" / "_".join(["native", *map(str, cards)])
        folder.mkdir(parents=True, exist_ok=True)
        library = folder / "_C.abi3.so"
        (folder / "build.ninja").write_text(ninja_file(library, nvcc, cards))
        subprocess.run([sys.executable, "-m", "ninja", "-C", folder, f"-j{parallel_jobs()}"], check=True)
        destination = Path(self.get_ext_fullpath(extension.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, destination)


def missing_tools() -> list[str]:
    """What pip should add to its build environment. It asks through egg_info."""
    return nvcc_requirements() if "egg_info" in sys.argv and not find_nvcc() and choose_cards(None) else []


if __name__ == "__main__":
    if sys.platform != "linux":
        sys.exit("tcgen_ops builds only on Linux. On Windows, use WSL 2.")
    setup(
        setup_requires=missing_tools(),
        ext_modules=[Extension("tcgen_ops._C", [str(path.relative_to(ROOT)) for path in SOURCES], py_limited_api=True)],
        cmdclass={"build_ext": NinjaBuild},
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
