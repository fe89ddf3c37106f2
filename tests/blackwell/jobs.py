"""What runs on the model. Each job gets a process of its own, because a fault ends a CUDA context.

Usage: python -m tests.blackwell.jobs JOB JSON_ARGUMENTS. It prints {"runs": ..., "complaints": [...]} last.
"""

import ctypes
import json
import os
import sys
import warnings
from itertools import product

import torch

from tcgen_ops import FP4Linear, formats, ops
from tcgen_ops.ops import conformance, first_use
from tcgen_ops.ops.conformance import Case, Reference, Trial

DEVICE = torch.device("cuda", 0)
# The seed modulo 4 picks who is slow: nobody, the tensor core, the loads, or the readers of their results.
SEEDS = range(4)
# The library that holds the model's runtime; for a witness it is not the product's.
runtime = None


def _trust():
    first_use.adopt(0, first_use.Verdict(True, "under test"))


def _tried(trial, plan, seeds):
    """A complaint or None for each seed. Seeds change the timing alone, so all must give the same bits."""
    first = None
    for seed in seeds:
        print(f"{plan.name} on {trial.case}, seed {seed}", file=sys.stderr)
        runtime.model_set_seed(seed)
        trial.soil_memory(plan)
        out = trial.run(plan)
        first = out if first is None else first
        same = torch.equal(out.view(torch.int16), first.view(torch.int16))
        error = trial.error_of(out) or (None if same else "the bits depend on timing")
        yield error and f"{plan.name} on {trial.case}, seed {seed}: {error}"


def many_tiles(format):
    """Every tiling under every kind of seed, on a card so small that each CTA gets many tiles."""
    _trust()
    trial = Trial(Case(format, torch.bfloat16, 530, 296, 600), DEVICE)
    for index, plan in enumerate(trial.plans()):
        yield from _tried(trial, plan, [4 * index + seed for seed in SEEDS])


def edges(format):
    _trust()
    for turn, shape in enumerate([*conformance.EDGE_SHAPES, (150, 100, 1100)]):
        trial = Trial(Case(format, (torch.float16, torch.bfloat16)[turn % 2], *shape), DEVICE, turn)
        for index, plan in enumerate(trial.plans()):
            yield from _tried(trial, plan, [turn + index])


def residuals():
    _trust()
    for turn, shape in enumerate([(17, 8, 1), (31, 40, 80), (40, 200, 2100), (300, 264, 400)]):
        format, dtype = list(formats.FORMATS)[turn // 2], (torch.float16, torch.bfloat16)[turn % 2]
        trial = Trial(Case(format, dtype, *shape), DEVICE, turn)
        for index, plan in enumerate(trial.plans()):
            runtime.model_set_seed(turn + index)
            error = trial.residual_error_of(plan, trial.run(plan))
            yield error and f"{plan.name} on {trial.case}: {error}"


def gates():
    _trust()
    for turn, shape in enumerate([(17, 64, 1), (40, 192, 2100), (300, 448, 400), (150, 192, 200, 5)]):
        format, dtype = list(formats.FORMATS)[turn // 2], (torch.float16, torch.bfloat16)[turn % 2]
        trial = Trial(Case(format, dtype, *shape), DEVICE, turn)
        for index, plan in enumerate(trial.plans(gated=True)):
            runtime.model_set_seed(turn + index)
            error = trial.error_of(trial.run(plan)) or trial.gate_error_of(plan)
            yield error and f"{plan.name} on {trial.case}: {error}"


def full_size():
    """Real layers, and more rows or columns than a grid's y and z can count, on a card of the real size."""
    _trust()
    for turn, shape in enumerate(conformance.LARGE_SHAPES):
        trial = Trial(Case(list(formats.FORMATS)[turn % 2], torch.bfloat16, *shape), DEVICE, turn)
        yield from _tried(trial, trial.plans()[0], [4 * turn])


def _layer_error(layer, x, out):
    plan = ops.choose(DEVICE, layer.format, x.dtype, 4, x.numel() // x.shape[-1], *layer.weight.shape)
    if plan.activation_bits != 4:
        return f"{plan.name} was chosen for {list(x.shape)}"
    rounded = formats.simulate_fp4_input(x, layer.format).flatten(0, -2)
    error = Reference(rounded, layer.dequantize(torch.float32), layer.bias, x.dtype).error_of(out.flatten(0, -2))
    return error and f"{plan.name} on {list(x.shape)}: {error}"


def boundaries():
    """Both sides of every row count at which the choice among the FP4 plans changes."""
    _trust()
    layer = FP4Linear.from_linear(torch.nn.Linear(1024, 512, device=DEVICE, dtype=torch.bfloat16))
    chosen = {m: ops.choose(DEVICE, "nvfp4", torch.bfloat16, 4, m, 512, 1024) for m in range(1, 1400)}
    changes = [m for m in range(2, 1400) if chosen[m].name != chosen[m - 1].name]
    sides = {side for change in changes for side in (change - 1, change)}
    for m in sorted(side for side in sides if chosen[side].activation_bits == 4):
        runtime.model_set_seed(m)
        x = torch.randn(m, 1024, device=DEVICE, dtype=torch.bfloat16)
        yield _layer_error(layer, x, layer(x))


def transformer():
    """Each layer of two blocks matches the reference on the input that it really gets, which may be a view."""
    _trust()
    errors = []

    def linear(inputs, outputs, format):
        layer = FP4Linear.from_linear(torch.nn.Linear(inputs, outputs), format).to(DEVICE, torch.float16)
        layer.register_forward_hook(lambda layer, inputs, out: errors.append(_layer_error(layer, inputs[0], out)))
        return layer

    hidden = torch.randn(2, 200, 512, device=DEVICE, dtype=torch.float16)
    for format in formats.FORMATS:
        normed = torch.nn.functional.rms_norm(hidden, [512])
        q, k, v = linear(512, 1536, format)(normed).unflatten(2, (3, 8, 64)).permute(2, 0, 3, 1, 4)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        hidden = hidden + linear(512, 512, format)(attended.transpose(1, 2).flatten(2))
        gate, up = linear(512, 1360, format)(torch.nn.functional.rms_norm(hidden, [512])).chunk(2, -1)
        hidden = hidden + linear(680, 512, format)(up.mul_(torch.nn.functional.silu(gate)))
    yield from errors
    yield None if hidden.isfinite().all() else "the output is not finite"


def rounded_inputs():
    """An identity matrix shows each rounded value by itself, where a sum would hide a small block beside an outlier."""
    _trust()
    identity = torch.nn.Linear(512, 512)
    torch.nn.init.eye_(identity.weight)
    torch.nn.init.zeros_(identity.bias)
    blocks = torch.randn(400, 32, 16, device=DEVICE)
    blocks[::2] = blocks[::2].mul(4).round()  # Ties, between codes and between the two scales.
    octaves = torch.randint(-22, 1, (400, 32, 1), device=DEVICE) + torch.randint(-10, 10, (400, 1, 1), device=DEVICE)
    for format, dtype in product(formats.FORMATS, (torch.bfloat16, torch.float16)):
        x = (blocks * torch.exp2(octaves.float())).flatten(1).to(dtype)
        layer = FP4Linear.from_linear(identity, format).to(DEVICE, dtype)
        yield _layer_error(layer, x, layer(x))


def planted(format, plan_start):
    """Stops at the first complaint."""
    _trust()
    # With a short K, the tensor core gets back to an accumulator while slow readers are still at it.
    for seed, k in (*((seed, 1700) for seed in (0, 1, 2, 3, 5, 6, 7)), (11, 256), (15, 256), (19, 256)):
        trial = Trial(Case(format, torch.bfloat16, 512, 296, k), DEVICE, seed)
        plan = next(plan for plan in trial.plans() if plan.name.startswith(plan_start))
        yield (complaint := next(_tried(trial, plan, [seed])))
        if complaint:
            return


def first_forward():
    """What a user does. Complains with the warning, if there is one, and shows that the result is right either way."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer = FP4Linear.from_linear(torch.nn.Linear(1024, 1024, dtype=torch.bfloat16)).cuda()
    x = torch.randn(512, 1024, device=DEVICE, dtype=torch.bfloat16)
    out = layer(x)
    if ours := [str(warning.message) for warning in caught if "tcgen_ops" in str(warning.message)]:
        expected = x.float() @ layer.dequantize(torch.float32).T + layer.bias
        assert (out - expected).norm() < 0.01 * expected.norm()
        assert runtime.model_launch_count() == 0
        yield ours[0]
    else:
        yield _layer_error(layer, x, out)


def _witness_operand(rows, k, format):
    """Under these scales all partial sums are exact in fp32, so any order of addition gives the same bits."""
    codes = torch.randint(256, (rows, k // 2), dtype=torch.uint8, device=DEVICE)
    choices = torch.tensor([0x30, 0x38, 0x3C, 0x40] if format.has_tensor_scale else [126, 127, 128, 129])
    scales = choices[torch.randint(4, (rows, k // format.block))].to(DEVICE, torch.uint8)
    values = formats.decode_e2m1(formats.unpack_nibbles(codes))
    return codes, scales, values.double() * formats.decode_scales(scales, format).repeat_interleave(format.block, 1)


def _witness(format, m, n, k, launch):
    for seed in SEEDS:
        runtime.model_set_seed(seed)
        (*a, a_values), (*b, b_values) = (_witness_operand(rows, k, formats.FORMATS[format]) for rows in (m, n))
        out = torch.full((m, n), torch.nan, device=DEVICE)
        if status := launch(*a, *b, out):
            raise RuntimeError(f"CUDA error {status}")
        wrong = int((out != a_values @ b_values.T).sum())
        yield f"seed {seed}: {wrong} of {m * n} outputs are wrong" if wrong else None


def triton(format, k, threads, shared_bytes):
    def launch(*tensors):
        values = [ctypes.c_uint64(value) for value in (*(tensor.data_ptr() for tensor in tensors), 384, 0, 0)]
        arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        return runtime.model_launch(b"product", 2, 3, threads, shared_bytes, arguments)

    return _witness(format, 256, 384, k, launch)


def cutlass(format):
    def in_atoms(scales):
        return scales.unflatten(0, (-1, 4, 32)).unflatten(3, (-1, 4)).permute(0, 3, 2, 1, 4).contiguous()

    def launch(a, a_scales, b, b_scales, out):
        tensors = (a, in_atoms(a_scales), b, in_atoms(b_scales), out)
        return runtime.multiply(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors), 768, 512, 1280, 4)

    return _witness(format, 768, 512, 1280, launch)


if __name__ == "__main__":
    runtime = ctypes.CDLL(os.environ["MODEL_RUNTIME"])
    runtime.model_fault.restype = ctypes.c_char_p
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    outcomes = []
    try:
        for outcome in globals()[sys.argv[1]](*json.loads(sys.argv[2])):
            outcomes.append(outcome)
    except RuntimeError as error:
        outcomes.append(runtime.model_fault().decode() or str(error))
    print(json.dumps({"runs": len(outcomes), "complaints": list(filter(None, outcomes))}), flush=True)
