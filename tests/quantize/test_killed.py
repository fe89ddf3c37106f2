"""A calibration killed before any one of its changes to the disk.

Autograd's threads do not survive a fork, so the killing is done by this file as a program.
"""

import itertools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import tcgen_ops
from tests.killing import killed_at
from tests.tiny import contents, tiny_model


def quantize(source, folder):
    method = tcgen_ops.Calibrated(tokens=32, progress=False)
    tcgen_ops.quantize_checkpoint(source, folder / "out", method=method, overwrite=True)


def kill_at_every_point(root):
    torch.set_num_threads(1)  # Threads do not survive a fork.
    tiny_model(max_position_embeddings=16).save_pretrained(root / "source")
    quantize(root / "source", root / "whole")
    for point in itertools.count():
        (folder := root / f"killed_{point}").mkdir()
        if not killed_at(point, folder, partial(quantize, root / "source", folder)):
            return point
        if (folder / "out").exists():
            assert contents(folder / "out") == contents(root / "whole/out"), point
        quantize(root / "source", folder)
        assert contents(folder) == contents(root / "whole"), point


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_run_resumes_to_the_same_bytes_and_leaves_nothing_behind(tmp_path):
    command = [sys.executable, "-m", "tests.quantize.test_killed", str(tmp_path)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    # Each of the four steps is begun, half written, renamed and at last removed.
    assert int(done.stdout) > 4 * 4


if __name__ == "__main__":
    print(kill_at_every_point(Path(sys.argv[1])))
