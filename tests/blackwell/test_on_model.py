"""Runs the shipped Blackwell kernels, other people's, and broken copies of ours on the instruction model."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.blackwell import build
from tests.blackwell.faults import FAULTS

pytestmark = pytest.mark.gpu

FORMAT_OF_BLOCK = {16: "nvfp4", 32: "mxfp4"}
SHARED_BYTES = {100: 232448, 120: 101376}
LARGEST_PLAN = {100: "tcgen05 128x256 k1 w1 c2", 120: "mma_fp4 128x256 k1"}
SECONDS = 150


def run_job(job, *arguments, cubins, runtime=None, sm=100, sms=2, **environment):
    library = build.product_library()
    environment |= {
        "TCGEN_OPS_LIBRARY": str(library),
        "MODEL_RUNTIME": str(runtime or library),
        "MODEL_CARD": f"{sm} {sms} {SHARED_BYTES[sm]}",
        "MODEL_CUBINS": "\n".join(map(str, cubins)),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "tests.blackwell.jobs", job, json.dumps(arguments)]
    start = time.monotonic()
    try:
        child = subprocess.run(
            command, env=os.environ | environment, cwd=build.ROOT, capture_output=True, text=True, timeout=SECONDS
        )
    except subprocess.TimeoutExpired as expired:
        raise AssertionError(f"{job} hangs after {(expired.stderr or b'')[-300:]}") from None
    assert child.stdout.endswith("}\n"), child.stderr[-2000:]
    return json.loads(child.stdout.splitlines()[-1]) | {
        "seconds": round(time.monotonic() - start),
        "last_run": child.stderr.splitlines()[-1:],
    }


def ours(job, sm, sms, *arguments, fault=None, **environment):
    cubins = [build.twin(build.shipped_ptx(sm)), *([build.faulty_twin(fault)] if fault else [])]
    return run_job(job, *arguments, cubins=cubins, sm=sm, sms=sms, **environment)


def triton(sm, block):
    ptx = build.triton_ptx(sm, block)
    sizes = json.loads(ptx.with_suffix(".json").read_text())
    return run_job("triton", FORMAT_OF_BLOCK[block], build.TRITON_K, *sizes.values(), cubins=[build.twin(ptx)], sm=sm)


def cutlass(name):
    return run_job("cutlass", name[-5:], cubins=[build.cutlass_twin(name)], runtime=build.cutlass_library(name))


def planted(name):
    fault = FAULTS[name]
    return ours("planted", fault.sm, 2, fault.format, fault.plan or LARGEST_PLAN[fault.sm], fault=name)


def first_forward(sm, fault=None):
    with tempfile.TemporaryDirectory() as cache:
        result = ours("first_forward", sm, 4, fault=fault, XDG_CACHE_HOME=cache)
        return result | {"kept": [json.loads(path.read_text()) for path in Path(cache).glob("tcgen_ops/*")]}


@pytest.fixture(scope="module")
def started(request):
    """Starts the jobs of all selected tests at once, since each spends most of its time starting up."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the model runs on compute capability 9.0")
    parameters = (item.callspec.params for item in request.session.items if item.module is request.module)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield {params["result"]: pool.submit(params["result"]) for params in parameters}


@pytest.fixture
def result(request, started):
    try:
        outcome = started[request.param].result()
    except build.Unavailable as reason:
        pytest.skip(str(reason))
    print(outcome)
    return outcome


def with_results(names, rows):
    """Parametrizes a test by {id: (job, other arguments...)}; `result` becomes what the job returned."""
    return pytest.mark.parametrize(names, list(rows.values()), ids=list(rows), indirect=["result"])


@with_results(
    ["result", "passes"],
    {
        "sm100": (partial(first_forward, 100), True),
        "sm120": (partial(first_forward, 120), True),
        "wrong_answer": (partial(first_forward, 100, "wrong_scale_column"), False),
        "crash": (partial(first_forward, 100, "lanes_of_another_warp"), False),
    },
)
def test_the_first_use_check_admits_sound_kernels_only(result, passes):
    assert [verdict["passed"] for verdict in result["kept"]] == [passes]
    assert result["runs"] == 1
    assert ["weight-only" in complaint for complaint in result["complaints"]] == ([] if passes else [True])


@with_results(
    ["result", "least_runs"],
    {
        f"sm{sm}-{job}-{'-'.join(arguments)}".strip("-"): (partial(ours, job, sm, sms, *arguments), runs)
        for sm, tilings in ((100, 15), (120, 4))
        for job, sms, arguments, runs in [
            *(("many_tiles", 2, [format], 4 * tilings) for format in FORMAT_OF_BLOCK.values()),
            *(("edges", 16, [format], 40) for format in FORMAT_OF_BLOCK.values()),
            ("residuals", 16, [], 12),
            ("gates", 16, [], 8),
            ("full_size", 148, [], 5),
            ("boundaries", 16, [], 4),
            ("transformer", 2, [], 9),
            ("rounded_inputs", 2, [], 4),
        ]
    },
)
def test_our_kernels_match_the_reference(result, least_runs):
    assert result["complaints"] == []
    assert result["runs"] >= least_runs


@with_results(
    "result",
    {f"triton-sm{sm}-block{block}": partial(triton, sm, block) for sm, block in build.TRITON_KERNELS}
    | {f"cutlass-{name}": partial(cutlass, name) for name in build.CUTLASS_KERNELS},
)
def test_kernels_proven_on_blackwell_are_exact_on_the_model(result):
    assert (result["runs"], result["complaints"]) == (4, [])


@with_results(["result", "symptom"], {name: (partial(planted, name), fault.symptom) for name, fault in FAULTS.items()})
def test_planted_faults_are_caught(result, symptom):
    assert len(result["complaints"]) == 1
    assert re.search(symptom, result["complaints"][0])
