"""Small runs of every kernel, for compute-sanitizer: `make sanitize`."""

import torch

from tcgen_ops import formats, ops
from tcgen_ops.nn.fused import Projection
from tcgen_ops.ops import attention, fp8, fused, layout, mixture, sampling
from tcgen_ops.ops.conformance import Case, Trial
from tests.ops.test_fused import on_gpu, random_adapters, random_gemma_norms, random_heads, random_layer, random_norm
from tests.ops.test_gemm import variety
from tests.ops.test_mixture import GATES, random_experts

# Those with 64 or 448 outputs can be gated, and the widest gives a CTA several tiles.
SHAPES = (
    (3, 33, 192),
    (13, 64, 1088),
    (24, 40, 4160),
    (29, 40, 80),
    (100, 136, 900),
    (700, 448, 200),
    (70, 72, 320, 5),
    (13, 70, 1088),
    (260, 136, 900),
)


def run_fused(dtype=torch.float16):
    """What lies between a decoder's GEMMs. tests/ops checks the results."""

    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=dtype)

    for rows, width in (3, 72), (140, 1040):
        norms = on_gpu((random_norm(width, dtype), *random_gemma_norms(width, dtype)))
        for norm in norms:
            fused.add_rms_norm(random(rows, width), random(rows, width), norm)
        fused.gate(random(rows, 2 * width), "silu")
    # Enough rows that the norm's kernel rounds them, on a card that gains from that.
    layer = Projection(random_layer(2048, width, dtype, 8)).joined
    for norm in norms:
        fused.norm_linear(random(300, width), random(300, width), norm, layer)
    for heads, kv_heads, head_dim, window, places, options in (
        (9, 1, 64, 0, [0, 37], {}),
        (4, 2, 128, 600, [690], {}),
        (2, 2, 96, 0, [530, 3], {"rotated": 48}),
        (5, 1, 256, 0, [300, 17], {"softcap": 5.0, "plus_one": True}),
    ):
        batch, features = len(places), (heads + 2 * kv_heads) * head_dim
        cache = on_gpu(random_heads(batch, kv_heads, max(*places, 140) + 1, head_dim, dtype, True, heads, **options))
        attention.attend_prompt(random(batch, 131, features), cache, 0.1, window)
        counters = torch.zeros(batch, heads, dtype=torch.int32, device="cuda")
        attention.attend_step(random(batch, 1, features), cache, torch.tensor(places).cuda(), counters, 0.1, window)
    for kind, activation in (torch.float32, "silu"), (dtype, ""):
        adapters = on_gpu(random_adapters(1048, kind, (0, 72, 4), (72, 72, 20)))
        fused.adapt(random(5, 144), random(5, 1048), adapters, activation)
    for format, gate in zip(formats.FORMATS, (GATES[0], GATES[-1]), strict=True):
        experts, x = random_experts(5, 3, 416, 160, dtype, format, gate, bias=True), random(2, 416)
        rows, logits = mixture.score_experts(x, on_gpu(random_norm(416, dtype)), random(5, 416), random(5))
        mixture.add_unsorted(x, rows, logits, experts)
        mixture.run_sorted(rows, logits, experts)


def run_fp8_weights(dtype=torch.float16):
    for m, n, k, block in (1, 33, 64, 64), (13, 70, 1088, 128), (32, 200, 320, 320):
        codes = torch.randint(120, (n, k), dtype=torch.uint8, device="cuda")
        weight = codes, torch.rand(n, -(-k // block), device="cuda"), block
        fp8.linear(torch.randn(m, k, device="cuda", dtype=dtype), *weight, torch.ones(n, device="cuda", dtype=dtype))
        fp8.dequantize(*weight, dtype)
    fp8.dequantize(codes[:5, :70].contiguous(), torch.rand(5, 3, device="cuda"), 24, torch.float32)


@torch.no_grad()
def main():
    device, runs = torch.device("cuda"), 0
    for turn, shape in enumerate(SHAPES):
        for bits in (16, 8):
            trial = Trial(Case(list(formats.FORMATS)[turn % 2], torch.float16, *shape, activation_bits=bits), device)
            for plan in variety(trial.plans(), extra=0):
                out = trial.run(plan)
                assert not (trial.error_of(out) or trial.residual_error_of(plan, out) or trial.gate_error_of(plan)), (
                    plan
                )
                runs += 1
    long_rows = Trial(Case("nvfp4", torch.float16, 18, 40, 8300, activation_bits=8), device)  # A cluster rounds each.
    for plan in long_rows.plans()[:1]:
        long_rows.run(plan)
    for format in formats.FORMATS:
        matrix = torch.randn(33, 70, device=device)
        for weight in (ops.quantize(matrix, format), ops.search(matrix, format)):
            packed = layout.pack(weight)
            ops.dequantize(*packed, 33, 70, torch.float16)
            layout.unpack(*packed, 33, 70, divides=False)
    _, _, places = ops.route(torch.randint(9, (37, 3), device=device), 9)
    ops.combine(torch.randn(111, 24, device=device).half(), places, torch.rand(37, 3, device=device))
    for width, top_k in (101, 0), (20001, 50), (20001, 5000):
        sampling.truncate(torch.randn(2, width, device=device), top_k, 0.9)
    run_fp8_weights()
    run_fused()
    torch.cuda.synchronize()
    print(f"{runs} GEMM plans ran")


if __name__ == "__main__":
    main()
