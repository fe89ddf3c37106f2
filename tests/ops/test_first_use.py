"""The first-use check, with small programs in the place of the kernels. tests/blackwell runs it on the real ones."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from tcgen_ops import formats
from tcgen_ops.ops import conformance, first_use

RUNNING = {"running": "tcgen05 on a case"}
RIGHT = {"plan": "tcgen05", "case": "a case", "fault": None}
DONE = {"finished": True}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`start(records, ending)` acts as a new process whose check prints `records` and then runs `ending`."""
    state = SimpleNamespace(checks=0, trusted=None, identity="card", cache=tmp_path / "tcgen_ops")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(first_use, "_identity", lambda index: state.identity)
    monkeypatch.setattr(first_use, "native", SimpleNamespace(trust_fp4=lambda _, on: setattr(state, "trusted", on)))

    def start(records, ending=""):
        def command(index, full):
            state.checks += 1
            lines = "\n".join(["some library's banner", *map(json.dumps, records)])
            return [sys.executable, "-S", "-c", f"import os, time; print({lines!r}, flush=True); {ending}"]

        monkeypatch.setattr(first_use, "_command", command)
        monkeypatch.setattr(first_use, "_verdicts", {})
        state.trusted = None
        return first_use.settle(0)

    state.start = start
    return state


def test_a_pass_is_kept_for_this_card_driver_and_build(machine):
    for identity, checks in (("card", 1), ("card", 1), ("new driver", 2)):
        machine.identity = identity
        assert machine.start([RUNNING, RIGHT, DONE]).passed
        assert (machine.trusted, machine.checks) == (True, checks)


@pytest.mark.parametrize(
    ("records", "ending", "cause"),
    [
        ([RUNNING, RIGHT | {"fault": "3 outputs are wrong"}, DONE], "", "3 outputs are wrong"),
        ([RUNNING, RIGHT, RUNNING], "raise RuntimeError('illegal instruction')", "illegal instruction"),
        ([RUNNING], "os.kill(os.getpid(), 9)", "status -9"),
        ([RUNNING], "time.sleep(600)", "no answer"),
    ],
)
def test_a_failure_is_told_and_kept(machine, monkeypatch, records, ending, cause):
    if "sleep" in ending:
        monkeypatch.setattr(first_use, "QUICK_SECONDS", 3)
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"tcgen05 on a case.*{cause}.*weight-only"):
            machine.start(records, ending)
        assert (machine.trusted, machine.checks) == (False, 1)


@pytest.mark.parametrize("records", [[], [RUNNING, RIGHT], [RUNNING, {"interrupted": "out of memory"}]])
def test_a_check_that_could_not_finish_is_no_pass_and_is_tried_again(machine, records):
    with pytest.warns(UserWarning, match="weight-only"):
        machine.start(records, "raise MemoryError")
    assert machine.trusted is False
    assert machine.start([RUNNING, RIGHT, DONE]).passed


@pytest.mark.parametrize("damage", ["", "[]", '{"passed": true'])
def test_a_damaged_verdict_is_replaced(machine, damage):
    machine.start([DONE])
    (path,) = machine.cache.iterdir()
    path.write_text(damage)
    assert machine.start([DONE]).passed
    assert machine.checks == 2


def test_a_cache_that_cannot_be_written_does_no_harm(machine):
    machine.cache.write_text("a file in the way")
    assert machine.start([DONE]).passed


@pytest.mark.parametrize("format", formats.FORMATS)
@pytest.mark.parametrize(("dtype", "experts"), [(torch.bfloat16, 0), (torch.float16, 5)])
def test_the_comparison_accepts_rounding_and_nothing_more(format, dtype, experts):
    trial = conformance.Trial(conformance.Case(format, dtype, 40, 50, 600, experts), torch.device("cpu"))

    def product(x):
        parts = zip(x.tensor_split(trial.starts[1:-1]), trial.weights, trial.bias, strict=True)
        return torch.cat([(rows @ weight.dequantize().T + bias).to(dtype) for rows, weight, bias in parts])

    out = product(trial.rounded)
    assert out[3:5].isnan().all() and out[5:].isfinite().all()
    assert trial.error_of(out) is None
    one_value_off = trial.rounded.clone()
    one_value_off[30, one_value_off[30].abs().argmax()] *= 0.75
    assert "wrong" in trial.error_of(product(one_value_off))
    assert "wrong" in trial.error_of(out.nan_to_num())
    out[-1, -1] = torch.nan
    assert trial.error_of(out).startswith("1 of")
