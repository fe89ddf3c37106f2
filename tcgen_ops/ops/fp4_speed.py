"""Times a layer beside torch's own FP4 and 16-bit products, for `tcgen doctor --full`."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tcgen_ops.formats import FORMATS, Format
from tcgen_ops.ops import layout, plans
from tcgen_ops.ops.convert import quantize
from tcgen_ops.ops.matmul import linear, run_plan
from tcgen_ops.ops.timing import Call, Replay, copies_for, microseconds

ROWS = (1, 16, 32, 128, 512, 2048, 8192)
LAYERS = ((4096, 4096), (28672, 4096), (4096, 14336), (8192, 8192))


def _torch_fp4_calls(format: Format, m: int, n: int, k: int, copies: int) -> list[Call]:
    """The product alone, of operands that are rounded already."""

    def operand(rows: int) -> tuple[Tensor, Tensor]:
        codes = torch.randint(256, (rows, k // 2), dtype=torch.uint8, device="cuda").view(torch.float4_e2m1fn_x2)
        scales = torch.rand(-(-rows // 128) * 128 * k // format.block, device="cuda") + 0.5
        return codes, scales.to(torch.float8_e4m3fn if format.has_tensor_scale else torch.float8_e8m0fnu)

    x, x_scales = operand(m)
    return [
        partial(torch._scaled_mm, x, codes.T, x_scales, scales, out_dtype=torch.bfloat16)
        for codes, scales in map(operand, [n] * copies)
    ]


def compare(device: torch.device) -> Iterator[dict[str, Any]]:
    """Microseconds for each shape. Ours include rounding the input."""
    card = plans.card(device)
    dtype = torch.bfloat16 if card.code_sm >= 80 else torch.float16
    for format, (n, k) in product(FORMATS.values(), LAYERS):
        weight = torch.randn(n, k, dtype=dtype, device=device)
        tiles, rows = layout.pack(quantize(weight, format))
        packed = [tiles.clone() for _ in range(copies_for(tiles.nbytes))]
        dense = [weight.clone() for _ in range(copies_for(weight.nbytes))]
        for m in ROWS:
            x = torch.randn(m, k, dtype=dtype, device=device)
            offered = plans.candidates(card, format, x.dtype, 4, m, n, k)
            replays = {
                "layer": Replay([partial(linear, x, copy, rows, None, n, k, 4) for copy in packed]),
                "weight_only": Replay([partial(linear, x, copy, rows, None, n, k, 16) for copy in packed]),
                "torch_16_bit": Replay([partial(F.linear, x, copy) for copy in dense]),
            }
            # torch has no such product before Blackwell, and none for MXFP4 on sm_120.
            with suppress(RuntimeError, ValueError):
                replays["torch_fp4"] = Replay(_torch_fp4_calls(format, m, n, k, len(packed)))
            # The plans that the cost model ranks first show whether it chose well.
            for plan in [plan.name for plan in offered if plan.activation_bits == 4][:4]:
                replays[plan] = Replay([partial(run_plan, plan, x, copy, rows, None, n) for copy in packed])
            times = dict(zip(replays, microseconds(list(replays.values())), strict=True))
            yield {"format": format.name, "shape": [m, n, k], "plan": offered[0].name, "microseconds": times}
