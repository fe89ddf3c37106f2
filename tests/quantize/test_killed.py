"""A calibration killed before any one of its changes to the disk. Run as a program, this file does the killing."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tcgen_ops
from tests.tiny import tiny_model

CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir")


def quantize(source, folder):
    method = tcgen_ops.Calibrated(tokens=32, progress=False)
    tcgen_ops.quantize_checkpoint(source, folder / "out", method=method, overwrite=True)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def die_at(point, folder):
    points = itertools.count()

    def reached():
        if next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def save_in_halves(step, file):
        save(step, file)
        file.flush()
        file.truncate(file.tell() // 2)
        reached()
        file.seek(0)
        save(step, file)

    save, torch.save = torch.save, save_in_halves
    sys.addaudithook(lambda event, args: event in CHANGES and str(args[0]).startswith(str(folder)) and reached())


def kill_at_every_point(root):
    torch.set_num_threads(1)  # Threads do not survive a fork.
    tiny_model(max_position_embeddings=16).save_pretrained(root / "source")
    quantize(root / "source", root / "whole")
    for point in itertools.count():
        (folder := root / f"killed_{point}").mkdir()
        if not (child := os.fork()):
            die_at(point, folder)
            quantize(root / "source", folder)
            os._exit(0)
        if not (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
            return point
        assert status == -signal.SIGKILL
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
