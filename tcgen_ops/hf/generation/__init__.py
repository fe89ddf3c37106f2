"""Fused blocks, a static cache and graph decoding behind the ordinary `model.generate`."""

from tcgen_ops.hf.generation.optimized import Route, last_generation, optimize, release

__all__ = ["Route", "last_generation", "optimize", "release"]
