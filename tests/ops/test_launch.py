"""A launch that fails raises, says what to do, and leaves no error behind for the next caller."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import torch

from tcgen_ops import formats
from tcgen_ops.ops import layout
from tcgen_ops.ops.library import native
from tests.blackwell import build

FAILED = "tcgen_ops: launching a kernel failed: "


@pytest.fixture(scope="module")
def failing_launch(tmp_path_factory):
    try:
        nvcc = build.nvcc()
    except build.Unavailable as reason:
        pytest.skip(str(reason))
    program, source = tmp_path_factory.mktemp("launch") / "program", Path(__file__).with_name("failing_launch.cu")
    options = ["-std=c++20", f"-I{build.ROOT / 'csrc'}", f"-L{Path(nvcc).parents[1] / 'lib'}"]
    options.append("-Xlinker=--wrap=cudaLaunchKernelExC,--wrap=cudaGetLastError")
    subprocess.run([nvcc, *options, source, "-o", program], check=True)
    return program


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (9, "invalid configuration argument$"),
        (35, "CUDA driver version is insufficient.*Update the NVIDIA driver"),
        (98, "invalid device function.*TORCH_CUDA_ARCH_LIST"),
        (209, "no kernel image.*TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_each_status_has_its_message(failing_launch, status, expected):
    message = subprocess.run([failing_launch, str(status)], capture_output=True, text=True, check=True).stdout
    assert re.match(FAILED + expected, message)


@pytest.mark.gpu
def test_a_launch_that_the_driver_refuses_raises_and_the_next_one_runs():
    weight = formats.quantize(torch.randn(32, 128), "mxfp4").to("cuda")
    expected, rows = layout.pack(weight)
    tiles, stream = torch.zeros_like(expected), torch.cuda.Stream()
    torch.cuda.synchronize()
    # A stream whose capture has gone wrong takes no launches. The driver is called directly, to leave torch sound.
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(stream.cuda_stream)
    with torch.cuda.stream(stream):
        assert driver.cuStreamBeginCapture_v2(handle, 1) == 0
        try:
            assert driver.cuStreamSynchronize(handle) != 0
            with pytest.raises(RuntimeError, match=FAILED + ".*capture"):
                native.pack(weight.codes, weight.scales, tiles, rows)
        finally:
            driver.cuStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))
        native.pack(weight.codes, weight.scales, tiles, rows)
        assert tiles.equal(expected)
