"""Mistakes planted in copies of the kernels' source. The model must catch each of them."""

import re
from dataclasses import dataclass

WRONG = "outputs are wrong"
STUCK = "timed out"


@dataclass(frozen=True)
class Fault:
    sm: int
    right: str
    wrong: str
    symptom: str
    """A pattern that the complaint must match."""
    plan: str = ""
    """How the name of the plan to run starts; by default the family's largest tile."""
    format: str = "nvfp4"

    def plant(self, source):
        pattern = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", self.right)))
        planted, count = re.subn(pattern, lambda _: self.wrong, source)
        if count != 1:
            raise ValueError(f"{self.right!r} occurs {count} times in the kernel")
        return planted


# An MMA and a load that race for the same columns, whichever of them came first.
_RACE = "while an MMA is writing it|overwritten before tcgen05.wait::ld"
_DISJOINT = "tcgen05 128x192 k1 w1 c1"

FAULTS = {
    "no_wait_for_loads": Fault(100, "ring.wait_full();", "", f"{WRONG}|{STUCK}"),
    "no_wait_for_a_free_stage": Fault(100, "ring.wait_empty();", "", f"{WRONG}|{STUCK}|launch failure"),
    "no_wait_for_sums": Fault(100, "ptx::mbarrier_wait(shared.sums_ready(count), parity_of(count));", "", _RACE),
    "no_wait_for_tmem_loads": Fault(100, "ptx::tcgen05_wait_ld();", "", "before tcgen05.wait::ld"),
    "no_wait_for_the_input": Fault(100, "ptx::griddepcontrol_wait();", "", WRONG),
    "wrong_phase": Fault(100, "return job / 2 % 2;", "return job % 2;", f"{_RACE}|{STUCK}"),
    "wrong_scale_column": Fault(
        100, "input_scales + 8 * slice, accumulate", "input_scales + 4 * slice, accumulate", WRONG
    ),
    "wrong_scale_id": Fault(100, "scale_id = block % 4", "scale_id = 0", WRONG, format="mxfp4"),
    "wrong_swizzle": Fault(
        100, "matrix_descriptor(address, kRowBytes)", "matrix_descriptor(address, kRowBytes) ^ 6ull << 61", WRONG
    ),
    "early_tmem_release": Fault(
        100, "accumulators_overlap(tokens) ? 0 : rounds - 1", "0", f"{_RACE}|{WRONG}", _DISJOINT
    ),
    "shared_columns_read_last": Fault(100, "(count % 2 ? round : rounds - 1 - round)", "round", f"{_RACE}|{WRONG}"),
    "lanes_of_another_warp": Fault(100, "(32 * warp << 16)", "0", "lanes of another"),
    "too_few_columns": Fault(100, "(shared.tmem_slot(), kTmemColumns)", "(shared.tmem_slot(), 256)", "tensor-memory"),
    "tmem_never_freed": Fault(100, "ptx::tcgen05_dealloc<kCtas>(tmem, kTmemColumns);", ";", "without freeing"),
    "sm120_no_wait_for_loads": Fault(120, "ring.wait_full();", "", f"{WRONG}|{STUCK}|launch failure"),
    "sm120_early_stage_release": Fault(
        120, "init_stage(threadIdx.x, 1, kMathWarps)", "init_stage(threadIdx.x, 1, kMathWarps / 2)", f"{WRONG}|{STUCK}"
    ),
    "sm120_wrong_scale_lane": Fault(120, "f % 2, i % 4)", "0, i % 4)", WRONG),
    "sm120_wrong_scale_byte": Fault(120, "block % 4, f % 2", "0, f % 2", WRONG, format="mxfp4"),
    "sm120_wrong_swizzle": Fault(
        120, "chunk_offset(lane % 16, 2 * half + lane / 16)", "lane % 16 * 64 + 32 * half + lane / 16 * 16", WRONG
    ),
}
