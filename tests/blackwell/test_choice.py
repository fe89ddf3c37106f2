"""Which kernel each card would get. None of them has to be present."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tcgen_ops import formats, ops
from tests.cards import imagined

B200 = imagined(100, 148, 227, 7700, 1965)
RTX_5090 = imagined(120, 170, 99, 1792, 2407)
BLACKWELL = {
    "B200": (B200, "tcgen05"),
    "B300": (imagined(103, 160, 227, 8000, 2032), "tcgen05"),
    "Thor": (imagined(110, 20, 227, 273, 1575), "tcgen05"),
    "RTX 5090": (RTX_5090, "mma_fp4"),
    "RTX PRO 6000": (imagined(120, 188, 99, 1792, 2617), "mma_fp4"),
    "GB10": (imagined(121, 48, 99, 273, 2418), "mma_fp4"),
}
each_card = pytest.mark.parametrize(("card", "kernel"), BLACKWELL.values(), ids=BLACKWELL)


def choose(card, m, n=4096, k=4096, bits=4, format="nvfp4"):
    return ops.choose(card, format, torch.bfloat16, bits, m, n, k)


def fp4_plans(card, *problem):
    return [plan for plan in ops.candidates(card, *problem) if plan.activation_bits == 4]


@each_card
@pytest.mark.parametrize("format", formats.FORMATS)
def test_prompts_run_in_fp4_and_decoding_keeps_its_input(card, kernel, format):
    assert [choose(card, m, format=format).kernel for m in (256, 4096, 70000)] == [kernel] * 3
    assert [choose(card, m, format=format).activation_bits for m in (1, 16)] == [16, 16]


@each_card
def test_the_floor_is_kept(card, kernel):
    assert choose(card, 4096, bits=8).activation_bits >= 8
    assert choose(card, 4096, bits=16).activation_bits == 16


@each_card
@pytest.mark.parametrize(("fact", "reason"), [("native", "not among the build's targets"), ("trusts_fp4", "check")])
def test_a_card_left_out_or_unproven_gets_a_weight_only_kernel_and_the_reason(card, kernel, fact, reason):
    plan = choose(replace(card, **{fact: False}), 4096)
    assert plan.activation_bits == 16
    assert reason in plan.reason


@pytest.mark.parametrize("sm", [80, 89, 90, 130])
def test_no_other_card_is_offered_fp4(sm):
    assert not fp4_plans(replace(B200, sm=sm, code_sm=min(sm, 120)), "nvfp4", torch.bfloat16, 4, 4096, 4096, 4096)


def test_tilings_follow_the_shape():
    assert choose(B200, 8192, 8192, 8192).name.startswith("tcgen05 128x256 k1 w1 c2")
    assert choose(RTX_5090, 8192, 8192, 8192).name.startswith("mma_fp4 128x256 k1")
    for card in (B200, RTX_5090):
        assert " k1 " not in fp4_plans(card, "nvfp4", torch.bfloat16, 4, 32, 1024, 28672)[0].name


@given(
    st.sampled_from(list(BLACKWELL.values())),
    st.sampled_from(list(formats.FORMATS.values())),
    st.tuples(st.integers(17, 70000), st.integers(1, 70000), st.integers(1, 30000)),
    st.sampled_from([0, 0, 8, 128]),
)
def test_every_plan_is_of_the_cards_family_and_fits(host, card_and_kernel, format, shape, experts):
    card, kernel = card_and_kernel
    plans = fp4_plans(card, format, torch.float16, 4, *shape, experts)
    assert {plan.kernel for plan in plans} == {kernel}
    for plan in plans:
        rows, tokens, split, ctas, stages = (
            int(re.search(rf"{mark}(\d+)", plan.name)[1]) for mark in (" ", "x", " k", " c", " s")
        )
        family = "sm100" if kernel == "tcgen05" else "sm120"
        assert host(f"kernel_{family}_shared_bytes", format.block, ctas * rows, tokens, stages) <= card.smem_bytes
        assert stages >= 3 and 128 * split < shape[2] + 128
        if kernel == "tcgen05":
            assert host(
                "instruction_is_legal",
                host("kernel_instruction", format.block, ctas * rows, tokens, 0),
                ctas,
                format.block,
            )
            # A stage of 256 k has up to 48 columns of scales.
            assert host("kernel_accumulator_column", 1, tokens) + tokens + 48 <= 512
