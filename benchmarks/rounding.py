"""What rounding to 8 bits per row costs a product, in E4M3 and in INT8: `python -m benchmarks.rounding`."""

import torch
from torch import Tensor

from tcgen_ops import formats


def round_to_int8(matrix: Tensor) -> Tensor:
    step = matrix.abs().amax(-1, keepdim=True) / 127
    return (matrix / step).round() * step


def main() -> None:
    torch.manual_seed(0)
    print("relative error against the dequantized NVFP4 product; six input channels are larger by `outliers`")
    for k in (4096, 28672):
        weight = formats.quantize(torch.randn(256, k), "nvfp4")
        dense = weight.dequantize()
        for outliers in (1, 100, 1000):
            x = torch.randn(128, k)
            x[:, torch.randperm(k)[:6]] *= outliers
            products = {
                "E4M3": formats.simulate_fp8_input(x) @ formats.simulate_fp8_weight(weight).T,
                "INT8": round_to_int8(x) @ round_to_int8(dense).T,
            }
            exact = x @ dense.T
            errors = (f"{name} {(product - exact).norm() / exact.norm():.1%}" for name, product in products.items())
            print(f"K {k}, outliers {outliers}:", ", ".join(errors))


if __name__ == "__main__":
    main()
