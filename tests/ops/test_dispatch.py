"""Which kernel each card before Blackwell would get, and what was built for it. None has to be present."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tcgen_ops import formats, ops
from tcgen_ops.ops import library
from tests.cards import cuobjdump, imagined

H100 = replace(imagined(90, 132, 227, 3352, 1980), cluster_sms=(132, 132, 117, 120, 110, 102, 105, 120))
CARDS = {
    "T4": imagined(75, 40, 64, 320, 1590),
    "A100": imagined(80, 108, 163, 2039, 1410),
    "RTX 3090": imagined(86, 82, 99, 936, 1695),
    "RTX 4090": imagined(89, 128, 99, 1008, 2520),
    "H100": H100,
}
SIZES = st.integers(0, 30).flatmap(lambda bits: st.integers(1, 1 << bits))


def kernel(card, m, bits=4, dtype=torch.float16):
    return ops.choose(card, "nvfp4", dtype, bits, m, 6144, 4096).kernel


@pytest.mark.parametrize(
    ("card", "decode", "prompt", "exact_prompt"),
    [
        ("T4", "mma_skinny", "mma", "mma"),
        ("A100", "mma_skinny", "mma", "mma"),
        ("RTX 3090", "mma_skinny", "mma", "mma"),
        ("RTX 4090", "mma_skinny", "mma_fp8", "mma"),
        ("H100", "mma_stream", "wgmma_fp8", "wgmma"),
    ],
)
def test_the_input_is_rounded_only_where_the_card_gains(card, decode, prompt, exact_prompt):
    card = CARDS[card]
    assert (kernel(card, 1), kernel(card, 2048), kernel(card, 2048, bits=16)) == (decode, prompt, exact_prompt)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@given(st.integers(1, 16), st.integers(1, 60000), st.integers(1, 60000))
def test_decoding_never_rounds_its_input(card, m, n, k):
    assert ops.choose(card, "nvfp4", torch.float16, 4, m, n, k).activation_bits == 16


def test_dtypes_without_a_kernel_run_in_torch():
    assert kernel(CARDS["T4"], 1, dtype=torch.bfloat16) == kernel(H100, 1, bits=16, dtype=torch.float32) == "torch"
    assert kernel(CARDS["T4"], 1, dtype=torch.float32) == "torch" != kernel(H100, 1, dtype=torch.float32)


def test_a_card_left_out_of_the_build_is_told_so():
    plan = ops.choose(replace(H100, code_sm=80, native=False), "nvfp4", torch.bfloat16, 4, 2048, 4096, 4096)
    assert plan.kernel == "mma"
    assert "not among the build's targets" in plan.reason


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@given(st.sampled_from(list(formats.FORMATS)), st.sampled_from([8, 16]), SIZES, SIZES, SIZES, st.sampled_from([0, 64]))
def test_any_shape_has_a_plan_within_the_floor(card, format, bits, m, n, k, experts):
    plans = ops.candidates(card, format, torch.float16, bits, m, n, k, experts)
    assert plans
    assert len({plan.name for plan in plans}) == len(plans)
    for plan in plans:
        assert plan.activation_bits >= bits and 0 < plan.microseconds < float("inf"), plan
        rounded_input = (m * (k + 132) + 256) * (plan.activation_bits == 8)
        assert 0 <= plan.scratch_bytes <= rounded_input + 3 * card.sms * 256 * 128 * 4, plan


def test_hopper_kernels_keep_their_pipelines_and_registers():
    if 90 not in library.BUILT_CARDS:
        pytest.skip("the library was built without sm_90")
    usage = dict(re.findall(r"Function (\w+(?:wgmma|stream)_kernel\w+):\n(.*)", cuobjdump("-res-usage")))
    assert usage
    assert all("STACK:0 " in line for name, line in usage.items() if "wgmma_kernel" in name)
    listing = cuobjdump("-sass", "-fun", ",".join(name for name in usage if "wgmma_kernel" in name))
    # Where ptxas serializes the wgmmas, it waits for all of them after each. Ours wait for all but the last one or two.
    for code in listing.split("Function : ")[1:]:
        assert code.count("gsb0, 0x1") == len(re.findall(r"[HQ]GMMA\..*gsb0", code)) > 0, code.split()[0]
