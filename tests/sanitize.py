"""Small runs of every kernel, for compute-sanitizer: `make sanitize`."""

import torch

from tcgen_ops import formats, ops
from tcgen_ops.ops import layout
from tcgen_ops.ops.conformance import Case, Trial
from tests.ops.test_gemm import variety

SHAPES = ((3, 33, 192), (13, 70, 1088), (24, 40, 4160), (29, 40, 80), (260, 136, 900), (70, 72, 320, 5))


def main():
    device, runs = torch.device("cuda"), 0
    for turn, shape in enumerate(SHAPES):
        for bits in (16, 8):
            trial = Trial(Case(list(formats.FORMATS)[turn % 2], torch.float16, *shape, activation_bits=bits), device)
            for plan in variety(trial.plans(), extra=0):
                assert trial.error_of(trial.run(plan)) is None, plan
                runs += 1
    for format in formats.FORMATS:
        matrix = torch.randn(33, 70, device=device)
        for weight in (ops.quantize(matrix, format), ops.search(matrix, format)):
            ops.dequantize(*layout.pack(weight), 33, 70, torch.float16)
    _, _, places = ops.route(torch.randint(9, (37, 3), device=device), 9)
    ops.combine(torch.randn(111, 24, device=device).half(), places, torch.rand(37, 3, device=device))
    torch.cuda.synchronize()
    print(f"{runs} GEMM plans ran")


if __name__ == "__main__":
    main()
