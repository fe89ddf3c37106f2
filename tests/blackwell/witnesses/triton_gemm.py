"""`tl.dot_scaled` as Triton compiles it for Blackwell: a witness for the instruction model.

Usage: triton_gemm.py SM BLOCK K OUT.ptx. It needs no GPU, and writes the launch's sizes beside the PTX.
"""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def product(a, a_scales, b, b_scales, out, n, K: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)
    total = tl.zeros((128, 128), tl.float32)
    for k in range(0, K, 128):
        pairs = k // 2 + tl.arange(0, 64)
        blocks = k // BLOCK + tl.arange(0, 128 // BLOCK)
        total = tl.dot_scaled(
            tl.load(a + rows[:, None] * (K // 2) + pairs[None, :]),
            tl.load(a_scales + rows[:, None] * (K // BLOCK) + blocks[None, :]),
            "e2m1",
            tl.load(b + columns[None, :] * (K // 2) + pairs[:, None]),
            tl.load(b_scales + columns[:, None] * (K // BLOCK) + blocks[None, :]),
            "e2m1",
            total,
        )
    tl.store(out + rows[:, None] * n + columns[None, :], total)


if __name__ == "__main__":
    sm, block, k = map(int, sys.argv[1:4])
    scales = "*fp8e4nv" if block == 16 else "*u8"
    types = ["*u8", scales, "*u8", scales, "*fp32", "i32", "constexpr", "constexpr"]
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(6)}
    signature = dict(zip(product.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(product, signature, {"K": k, "BLOCK": block}, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", sm, 32))
    sizes = {"threads": 32 * kernel.metadata.num_warps, "shared_bytes": kernel.metadata.shared}
    Path(sys.argv[4]).with_suffix(".json").write_text(json.dumps(sizes))
    Path(sys.argv[4]).write_text(kernel.asm["ptx"])
