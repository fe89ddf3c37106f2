"""Checkpoint files: reading every dialect into one description, validating them, and writing them."""

from tcgen_ops.checkpoint.files import CheckpointError

__all__ = ["CheckpointError"]
