"""Pins the model, and the kernels' descriptors, to tables that CUTLASS and MMA-Sim produced, and to each other."""

import csv
import json
import struct
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tcgen_ops import formats
from tests.blackwell.rewrite import UnknownInstruction, rewrite

ROW_BYTES = {"none": 16, "32B": 32, "64B": 64, "128B": 128}
BLOCK = {"ue4m3": 16, "ue8m0": 32}
HEADER = ".version 9.0\n.target sm_100a\n.address_size 64\n"


@pytest.fixture
def golden(shared):
    def read(name):
        text = (shared / "hardware/golden" / name).read_text()
        table = json.loads(text) if name.endswith(".json") else list(csv.DictReader(text.splitlines()))
        assert table
        return table

    return read


def pair(packed):
    return [packed >> 16, packed & 0xFFFF]


def dot(host, block, c_bits, a, a_scales, b, b_scales):
    words = [struct.unpack("<9I", codes + scales.ljust(4, b"\0")) for codes, scales in ((a, a_scales), (b, b_scales))]
    return host("dot", block, c_bits, *words[0], *words[1])


def test_instruction_descriptors(host, golden):
    for row in golden("instr_desc.csv"):
        block, word = BLOCK[row.pop("scale_type")], int(row.pop("idesc"), 16)
        m, n, a_id, b_id, *negated = fields = [int(value) for value in row.values()]
        assert [host("instruction_field", word, index) for index in range(7)] == [block == 32, *fields]
        assert host("instruction_is_legal", word, m // 128, block)
        if a_id == b_id and not any(negated):
            assert host("kernel_instruction", block, m, n, a_id) == word


def test_the_model_addresses_shared_memory_as_cutlass_does(host, golden):
    for tile in golden("smem_offsets.json").values():
        for row, chunk in product(range(128), range(8)):
            descriptor = int(tile["descs"][chunk // 2], 16)
            assert host("matrix_is_legal", descriptor)
            assert (
                host("matrix_address", descriptor, row, chunk % 2 * 16)
                == tile["tile_base"] + tile["chunk_offset"][row][chunk]
            )


def test_the_kernels_matrix_descriptors(host, golden):
    rows = [row for row in golden("smem_desc.csv") if row["swizzle"] != "none" and int(row["rows"]) > 8]
    assert {row["swizzle"] for row in rows} == {"32B", "64B", "128B"}
    for row in rows:
        width = ROW_BYTES[row["swizzle"]]
        box, byte = divmod(32 * int(row["k_step"]), width)
        offset = box * int(row["rows"]) * width + byte
        assert host("kernel_matrix", int(row["tile_base"]), width, offset) == int(row["desc"], 16)


def test_scales_travel_through_tensor_memory_as_in_cutlass(host, golden):
    """Replays each tile's copies, then looks up every scale of every MMA."""
    layouts = golden("sf_tmem_layouts.json")
    for tile in golden("tcgen05_tiles.json").values():
        source_of = {}
        for copy in tile["cp"]:
            descriptor, column = int(copy["sdesc"], 16), int(copy["taddr"], 16)
            assert host("kernel_matrix", host("matrix_address", descriptor, 0, 0), 16, 0) == descriptor
            for row, word, quarter in product(range(32), range(4), range(4)):
                lane, offset = pair(host("copied_to", row, word, quarter))
                source_of[lane, column + offset] = host("matrix_address", descriptor, row, 4 * word)
        per_mma = 64 // tile["block"]
        for step, mma in enumerate(tile["mma"]):
            for side, rows, id_field in (("sfa", 128, 3), ("sfb", tile["N"], 4)):
                column = int(mma[f"{side}_taddr"], 16) & 0xFFFF
                first_byte = host("instruction_field", int(mma["idesc"], 16), id_field)
                for row in range(rows):
                    lane, offset = pair(host("scale_at", row, row % 3))
                    expected = layouts[tile[f"{side}_layout"]]["entry"][row][step * per_mma][0]
                    assert source_of[lane, column + offset] + first_byte == tile["smem"][side] + expected


def test_the_kernels_scale_atoms(host, golden):
    offsets = golden("sf_global_offsets.json")["block16_256x8"]["offset"]
    assert [host("kernel_atom_offset", row) for row in range(128)] == [row[0] for row in offsets[:128]]


def test_tensor_memory_loads(host, golden):
    for row in golden("tmem_ld.csv"):
        bits = int(row["shape"].split("x")[1].rstrip("b."))
        assert pair(host("fragment_at", bits, int(row["thread"]), int(row["reg"]))) == [
            int(row["lane"]),
            int(row["col"]),
        ]


def test_sm120_fragments(host, golden):
    maps = golden("sm120_m16n8k64.json")
    for lane in range(32):
        for operand in "AB":
            for nibble, (row, k) in enumerate(maps[operand][lane]):
                assert pair(host(f"{operand.lower()}_held_by", row, k // 8)) == [lane, nibble // 8]
                assert k % 8 == nibble % 8
        assert [pair(host("accumulator_at", lane, reg)) for reg in range(4)] == maps["C"][lane]
    for block in (16, 32):
        for operand, rows, threads in (("a", 16, 2), ("b", 8, 4)):
            for row, thread in product(range(rows), range(threads)):
                lane = host(f"{operand}_scales_from", row, thread)
                assert maps[f"SF{operand.upper()}{block}"][lane][: 64 // block] == [
                    [row, k] for k in range(0, 64, block)
                ]


def test_conversion(host, golden):
    for row in golden("cvt_e2m1.csv"):
        assert host("e2m1_code", int(row["f32_bits"], 16)) == int(row["code"])


def test_arithmetic_is_bit_exact(host, golden):
    for row in golden("dot_k64.csv"):
        operands = (bytes.fromhex(row[name]) for name in ("a", "sfa", "b", "sfb"))
        assert dot(host, BLOCK[row["scale_type"]], int(row["c_bits"], 16), *operands) == int(row["d_bits"], 16)


# The tests below need no tables.


@given(st.sampled_from(list(formats.FORMATS.values())), st.integers(0, 2**32))
def test_arithmetic_agrees_with_the_reference(host, format, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(256, (2, 32), generator=generator, dtype=torch.uint8)
    scales = torch.randint(100, 127, (2, 64 // format.block), generator=generator, dtype=torch.uint8)
    steps = formats.decode_scales(scales, format).repeat_interleave(format.block, 1)
    products = (formats.decode_e2m1(formats.unpack_nibbles(codes)).double() * steps).prod(0)
    operands = [bytes(tensor[side].tolist()) for side in range(2) for tensor in (codes, scales)]
    (result,) = struct.unpack("<f", struct.pack("<I", dot(host, format.block, 0, *operands)))
    assert abs(result - products.sum()) <= 2**-22 * products.abs().sum()


@given(st.sampled_from([32, 64, 128]), st.integers(1, 100), st.integers(0, 255), st.integers(0, 7), st.integers(0, 1))
def test_the_model_reads_a_kernels_descriptor_as_tma_swizzles(host, width, kibibytes, row, chunk, rank):
    chunk %= width // 16
    descriptor = host("kernel_matrix", rank << 24 | 1024 * kibibytes, width, chunk // 2 * 32)
    swizzled = chunk ^ (row * width // 128 % (width // 16))
    assert host("matrix_is_legal", descriptor)
    assert host("matrix_address", descriptor, row, chunk % 2 * 16) == 1024 * kibibytes + row * width + 16 * swizzled


def test_the_model_refuses_illegal_descriptors(host):
    matrix, instruction = host("kernel_matrix", 1024, 128, 0), host("kernel_instruction", 16, 128, 64, 0)
    assert (matrix, instruction) == (0x4000404000010040, 0x08100480)
    for bit in (3, 14, 46, 49, 52, 61):
        assert not host("matrix_is_legal", matrix ^ 1 << bit)
    for bit in (2, 4, 5, 7, 11, 15, 20, 22, 27, 30, 31):
        assert not host("instruction_is_legal", instruction ^ 1 << bit, 1, 16)
    assert not host("instruction_is_legal", instruction, 2, 16)
    assert not host("instruction_is_legal", instruction, 1, 32)


@pytest.mark.parametrize(
    "statement",
    [
        "tcgen05.shift.cta_group::1.down [%r1];",
        "@%p1 tcgen05.cp.cta_group::1.128x256b [%r1], %rd1;",
        "tcgen05.mma.cta_group::1.kind::f16 [%r1], %rd1, %rd2, %r2, p;",
        "mbarrier.try_wait.shared::cta.b64 p, [%r1], %rd1;",
        "cvt.rn.f16x2.e2m1x2 %r1, b;",
    ],
)
def test_an_instruction_without_a_rule_is_an_error(statement):
    with pytest.raises(UnknownInstruction):
        rewrite(HEADER + statement, HEADER)
