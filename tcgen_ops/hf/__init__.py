"""transformers models with packed layers: quantizing, loading and saving them."""

from tcgen_ops.hf.export import quantize_checkpoint
from tcgen_ops.hf.generation import last_generation, optimize
from tcgen_ops.hf.loading import from_pretrained
from tcgen_ops.hf.quantizer import FP4Config

__all__ = ["FP4Config", "from_pretrained", "last_generation", "optimize", "quantize_checkpoint"]
