"""The operators behind the layers: native kernels where there are any, plain PyTorch elsewhere."""

from tcgen_ops.ops.convert import dequantize, quantize
from tcgen_ops.ops.grouped import combine, grouped_linear, route
from tcgen_ops.ops.matmul import linear, run_plan
from tcgen_ops.ops.plans import Card, Plan, build_info, candidates, card, choose, prepare
from tcgen_ops.ops.search import round_coupled, search, search_global_scale

__all__ = [
    "Card",
    "Plan",
    "build_info",
    "candidates",
    "card",
    "choose",
    "combine",
    "dequantize",
    "grouped_linear",
    "linear",
    "prepare",
    "quantize",
    "round_coupled",
    "route",
    "run_plan",
    "search",
    "search_global_scale",
]
