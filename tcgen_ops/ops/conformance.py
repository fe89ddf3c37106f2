"""Compares a card's plans with the reference. `first_use` runs `main`, on the FP4 x FP4 ones, in a child process."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tcgen_ops.formats import FORMATS, QuantizedWeight, simulate_fp4_input, simulate_fp8_input, simulate_fp8_weight
from tcgen_ops.ops import first_use, fp4_speed, layout, plans
from tcgen_ops.ops.fused import ACTIVATIONS
from tcgen_ops.ops.library import native
from tcgen_ops.ops.matmul import run_plan
from tcgen_ops.ops.plans import Plan


@dataclass(frozen=True)
class Case:
    format: str
    dtype: torch.dtype
    m: int
    n: int
    k: int
    experts: int = 0
    activation_bits: int = 4

    def __str__(self) -> str:
        experts = f" in {self.experts} experts" if self.experts else ""
        return f"{self.format} {str(self.dtype).removeprefix('torch.')} {self.m}x{self.n}x{self.k}{experts}"


# m, n, k and experts: one off the tiles, K shorter than a stage, K long enough to split, experts without rows.
EDGE_SHAPES = ((17, 1, 1), (31, 33, 80), (129, 464, 464), (257, 129, 128), (40, 200, 2100), (300, 136, 400, 5))
LARGE_SHAPES = ((64, 4096, 14336), (700, 6144, 4096), (4096, 4096, 4096), (33, 70000, 32), (70000, 40, 96))


def cases(sms: int, full: bool) -> list[Case]:
    """The quick ones reach every kernel, give each CTA several tiles, split K and gate."""
    shapes = [(530, 128 * sms + 40, 600), (70, 130, 1100), *(EDGE_SHAPES + LARGE_SHAPES if full else EDGE_SHAPES[-1:])]
    shapes.append((70, 192, 1100))  # It can be gated.
    dtypes = (torch.bfloat16, torch.float16)
    return [
        Case(format, dtype, *shape)
        for (first, format), (turn, shape) in product(enumerate(FORMATS), enumerate(shapes))
        for dtype in (dtypes if full else [dtypes[(first + turn) % 2]])
    ]


def _random_weight(case: Case, generator: torch.Generator) -> QuantizedWeight:
    """All codes, scales over some octaves, and a tensor scale for each row."""
    format = FORMATS[case.format]
    blocks = -(-case.k // format.block)

    def draw(low: int, high: int, columns: int) -> Tensor:
        shape = (case.n, columns)
        return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8, device=generator.device)

    codes = draw(0, 256, blocks * format.block // 2)
    if format.has_tensor_scale:
        return QuantizedWeight(format, codes, draw(0x40, 0x7F, blocks), case.k, 40.0 * draw(100, 250, 1).flatten())
    return QuantizedWeight(format, codes, draw(117, 123, blocks), case.k)


class Reference:
    """`x @ weight.T + bias`, give or take the output's own rounding and fp32 sums that round toward zero."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype, activation_bits: int = 4) -> None:
        x, weight, bias, limits = x.double(), weight.double(), bias.double(), torch.finfo(dtype)
        self.expected = torch.addmm(bias, x, weight.T)
        # An MMA takes 256 bits of each row. One on E4M3 keeps only 13 fraction bits of its 32 products and its sum.
        drift = 2.0**-8 if activation_bits == 8 else (x.shape[1] * activation_bits / 256 + 8) * 2.0**-23
        self.slack = torch.addmm(bias.abs(), x.abs(), weight.abs().T).mul_(drift)
        self.slack.add_(self.expected.abs().add_(limits.tiny), alpha=limits.eps / 2)

    def error_of(self, out: Tensor) -> str | None:
        near = torch.where(self.expected.isinf(), out == self.expected, (out - self.expected).abs_() <= self.slack)
        wrong = ~torch.where(self.expected.isnan(), out.isnan(), near)
        if not wrong.any():
            return None
        row, column = wrong.nonzero()[0].tolist()
        return (
            f"{int(wrong.sum())} of {wrong.numel()} outputs are wrong, "
            f"first [{row}, {column}]: {float(out[row, column]):.6g} for {float(self.expected[row, column]):.6g}"
        )


class Trial:
    """The operands of one case on a device."""

    def __init__(self, case: Case, device: torch.device, seed: int = 0) -> None:
        self.case = case
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device)

        self.weights = [_random_weight(case, generator) for _ in range(case.experts or 1)]
        self.tiles, self.rows = map(torch.stack, zip(*map(layout.pack, self.weights), strict=True))
        self.bias = normal(len(self.weights), case.n).to(case.dtype)
        x = normal(case.m, case.k) * normal(case.m, 1).clamp(-2, 2).exp() * normal(case.k).clamp(-2, 2).exp()
        x[1:2], x[2:3, 0], x[3:4, -1], x[4:5, 0] = 0, 10000, torch.nan, torch.inf
        self.x = x.to(case.dtype)
        bits = case.activation_bits
        rounded = simulate_fp8_input(self.x) if bits == 8 else self.x
        self.rounded = simulate_fp4_input(self.x, case.format) if bits == 4 else rounded
        # The first expert has one row, the second none, and the others ever more.
        later = [1 + (case.m - 1) * expert**2 // (case.experts - 2) ** 2 for expert in range(1, case.experts - 1)]
        self.starts = [0, 1, 1, *later] if case.experts else [0, case.m]
        self.offsets = torch.tensor(self.starts, dtype=torch.int32, device=device) if case.experts else None
        self._references = [
            Reference(rows, simulate_fp8_weight(weight) if bits == 8 else weight.dequantize(), bias, case.dtype, bits)
            for rows, weight, bias in zip(
                self.rounded.tensor_split(self.starts[1:-1]), self.weights, self.bias, strict=True
            )
        ]

    def plans(self, gated: bool = False) -> list[Plan]:
        """Those that round the input as the case says, the fastest first."""
        case = self.case
        card = plans.card(self.x.device)
        offered = plans.candidates(card, case.format, case.dtype, 4, case.m, case.n, case.k, case.experts, gated)
        return [plan for plan in offered if plan.activation_bits == case.activation_bits]

    def soil_memory(self, plan: Plan) -> None:
        """The allocator hands these blocks to the next run, so whatever it fails to write reads as NaN."""
        sizes = (2 * self.case.m * self.case.n, plan.scratch_bytes)
        for block in [self.tiles.new_empty(size) for size in sizes]:
            block.fill_(0xFF)

    def run(self, plan: Plan, *operands: Tensor) -> Tensor:
        """`operands` take the place of the tiles, rows and bias."""
        tiles, rows, bias = operands or (self.tiles, self.rows, self.bias)
        return run_plan(
            plan.name, self.x, tiles if self.case.experts else tiles[0], rows, bias, self.case.n, self.offsets
        )

    def error_of(self, out: Tensor) -> str | None:
        errors = map(Reference.error_of, self._references, out.tensor_split(self.starts[1:-1]))
        return next(filter(None, errors), None)

    def residual_error_of(self, plan: Plan, out: Tensor) -> str | None:
        """The epilogue that adds to a residual must add just `out`, the plan's plain result."""
        case = self.case
        if case.experts or case.n % 8:
            return None
        total = out.roll(1).nan_to_num(1, 1, 1)
        expected = total + out
        native.add_linear(self.x, self.tiles[0], self.rows, self.bias, case.n, case.k, 4, total, plan.name)
        return None if total.allclose(expected, rtol=0, atol=0, equal_nan=True) else "the sum with a residual is wrong"

    def gate_error_of(self, plan: Plan) -> str | None:
        """The epilogue that gates must give the bits of the gate's own kernel on the plan's plain result."""
        case = self.case
        if plan.name not in self._gating_plans:
            return None
        activation = list(ACTIVATIONS)[len(plan.name) % len(ACTIVATIONS)]
        operands = self.tiles, self.rows, self.bias
        # A gated GEMM takes groups of rows from both halves in turn, and a row's place decides how its K is cut.
        in_turn = (x.unflatten(1, (2, case.n // 64, -1)).transpose(1, 2).flatten(1, 3) for x in operands)
        plain = self.run(plan, *in_turn).view(case.m, -1, 2, layout.GROUP_ROWS).transpose(1, 2).flatten(1)
        tiles = self.tiles if case.experts else self.tiles[0]
        gated = native.gated_linear(
            self.x, tiles, *operands[1:], case.n, case.k, 4, self.offsets, activation, plan.name
        )
        same = gated.allclose(native.gate(plain, activation), rtol=0, atol=0, equal_nan=True)
        return None if same else f"the {activation} gate is wrong"

    @cached_property
    def _gating_plans(self) -> set[str]:
        return {plan.name for plan in self.plans(gated=True)} if self.case.n % (2 * layout.GROUP_ROWS) == 0 else set()

    def fault_of(self, plan: Plan) -> str | None:
        self.soil_memory(plan)
        # Back to back, so that each run overlaps the end of the one before.
        outputs = [self.run(plan).view(torch.int16) for _ in range(3)]
        if not all(torch.equal(output, outputs[0]) for output in outputs):
            return "repeated runs differ"
        out = outputs[0].view(self.case.dtype)
        return self.error_of(out) or self.residual_error_of(plan, out) or self.gate_error_of(plan)


def sweep(device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    """Names each launch before it starts, so that a crash or a hang can be laid at its door."""
    for case in cases(plans.card(device).sms, full):
        trial = Trial(case, device)
        for plan in trial.plans():
            yield {"running": f"{plan.name} on {case}"}
            yield {"plan": plan.name, "case": str(case), "fault": trial.fault_of(plan)}


def main(index: int, full: bool) -> None:
    """Prints one JSON record a line."""

    def emit(record: dict[str, Any]) -> None:
        print(json.dumps(record), flush=True)

    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    first_use.adopt(index, first_use.Verdict(True, "under test"))
    try:
        for record in sweep(device, full) if plans.card(device).has_fp4 else ():
            emit(record)
    except torch.OutOfMemoryError:
        emit({"interrupted": "out of memory"})
        raise
    for record in fp4_speed.compare(device) if full else ():
        emit({"timing": record})
    emit({"finished": True})
