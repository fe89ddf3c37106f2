"""What can be read off the built library without a GPU."""

import re
from functools import cache

import pytest

from tcgen_ops.ops import library
from tests.blackwell import build
from tests.blackwell.faults import FAULTS
from tests.blackwell.rewrite import rewrite
from tests.cards import cuobjdump

# The cards that bring a target into the build, the namespace of its GEMMs, and how many there are.
TARGETS = {"100": ({100, 103}, "sm100", 4), "110": ({110}, "sm100", 4), "120": ({120, 121}, "sm120", 8)}


@cache
def resources(target):
    """The registers, stack and static shared memory of each FP4 x FP4 kernel."""
    cards, family, gemms = TARGETS[target]
    if not cards & set(library.BUILT_CARDS):
        pytest.skip(f"the library was built without sm_{target}")
    usage = {}
    for section in cuobjdump("-res-usage").split("Fatbin elf code")[1:]:
        if re.search(rf"arch = sm_{target}f?\n", section):
            for name, line in re.findall(rf"Function (\w+(?:{family}|fp4_input)\w+):\n(.*)", section):
                usage[name] = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
    assert len(usage) == gemms + 4
    return usage


@cache
def disassembly(target):
    listing = cuobjdump("-sass", "-fun", ",".join(resources(target)))
    ours = "".join(part for part in listing.split("Fatbin elf code") if re.search(rf"arch = sm_{target}f?\n", part))
    functions = dict(part.split("\n", 1) for part in ours.split("Function : ")[1:])
    assert functions.keys() == resources(target).keys()
    return functions


def gemms(target):
    """The SASS of each GEMM, by (is MXFP4, variant)."""
    found = {name: re.search(r"gemm\w+FormatE(\d)ELi(\d)", name) for name in disassembly(target)}
    code = {(match[1] == "1", int(match[2])): disassembly(target)[name] for name, match in found.items() if match}
    assert len(code) == TARGETS[target][2]
    return code


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_spills(target):
    for name, usage in resources(target).items():
        assert usage["STACK"] == usage["LOCAL"] == 0, name
        # Dispatch gives all of a CTA's shared memory to the stages; 1 KiB belongs to the system.
        assert "gemm" not in name or usage["SHARED"] <= 1024, name


@pytest.mark.parametrize("target", TARGETS)
def test_inputs_are_rounded_by_the_hardware(target):
    assert sum("F2FP.SATFINITE.E2M1" in code for code in disassembly(target).values()) == 4


@pytest.mark.parametrize("target", ["100", "110"])
def test_tcgen05_kernels(target):
    for (mxfp4, ctas), code in gemms(target).items():
        assert set(re.findall(r"UTCOMMA\S*", code)) == {"UTCOMMA" + ".2CTA" * (ctas == 2) + ".4X" * (not mxfp4)}
        for opcode in ("LDTM.16dp256bit", "UTCCP", "UTCBAR", "UTMALDG.4D", "STSM", "ACQBULK"):
            assert opcode in code
        assert ("UTMALDG.4D.MULTICAST.2CTA" in code) == (ctas == 2)


def test_sm120_kernels():
    for (mxfp4, _), code in gemms("120").items():
        scales = "E8" if mxfp4 else "UE4M3.4X"
        assert set(re.findall(r"\wMMA\S*", code)) == {f"OMMA.SF.16864.F32.E2M1.E2M1.{scales}"}
        assert "LDSM" in code and "UTMALDG.2D" in code and "UBLKCP" in code
        # A copy to .shared::cluster would call into the driver, which then reserves gigabytes.
        assert "CALL.ABS" not in code


def test_sm120_warps_ask_for_no_more_registers_than_the_cta_has():
    """Or setmaxnreg would wait for ever. The instruction model leaves it out, so it is checked here."""
    for name, code in disassembly("120").items():
        if "gemm" in name:
            kept = int(re.search(r"USETMAXREG.DEALLOC\S* (0x\w+)", code)[1], 16)
            taken = int(re.search(r"USETMAXREG.TRY_ALLOC\S* \w+, (0x\w+)", code)[1], 16)
            assert kept + 2 * taken <= 3 * resources("120")[name]["REG"]


@pytest.mark.parametrize("sm", [100, 120])
def test_the_model_knows_every_instruction(sm, tmp_path):
    try:
        build.compile_to_ptx(build.ROOT / f"csrc/gemm/sm{sm}_fp4.cu", sm, tmp_path / "kernels.ptx")
    except build.Unavailable as reason:
        pytest.skip(str(reason))
    ptx = (tmp_path / "kernels.ptx").read_text()
    assert not re.search(r"tcgen05\.|\.e2m1|\.f32x2|cta_group", rewrite(ptx, ptx[: ptx.index(".address_size 64") + 16]))
    # PTX requires these fences, but they assemble to nothing, so no run would miss them.
    assert sm == 120 or ("fence::before_thread_sync" in ptx and "fence::after_thread_sync" in ptx)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_each_fault_can_be_planted(fault):
    source = (build.ROOT / f"csrc/gemm/sm{fault.sm}_fp4.cu").read_text()
    assert fault.plant(source) != source
