"""Proves the FP4 x FP4 kernels on a card before dispatch may choose them there.

They were developed without Blackwell hardware. So they first run in a child process, where a crash or a hang costs
the caller nothing, and the verdict is kept for this card, driver and build.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from tcgen_ops.ops.library import PATH, native

QUICK_SECONDS = 120
FULL_SECONDS = 900

_lock = threading.Lock()
_verdicts: dict[int, "Verdict"] = {}


@dataclass(frozen=True)
class Verdict:
    passed: bool
    detail: str
    conclusive: bool = True
    """False if the kernels never got their chance, for want of memory for instance. Such a verdict is not kept."""


def _command(index: int, full: bool) -> list[str]:
    program = (
        "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
        f"from tcgen_ops.ops import conformance; conformance.main({index}, {full})"
    )
    # The child imports from where this process does, and -I keeps the working directory from getting in first.
    path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    return [sys.executable, "-I", "-c", program, json.dumps(path)]


def _run_child(index: int, full: bool) -> tuple[Verdict, list[dict[str, Any]]]:
    """The verdict, and the records that `conformance.main` printed."""
    seconds = FULL_SECONDS if full else QUICK_SECONDS
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as errors:
        child = subprocess.Popen(_command(index, full), stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        try:
            ending = f"the check ended with status {child.wait(seconds)}"
        except subprocess.TimeoutExpired:
            ending = f"no answer in {seconds} s"
        finally:
            child.kill()
            # A process that is stuck inside the driver may never be reaped.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(5)
        output.seek(0)
        errors.seek(0)
        records = [json.loads(line) for line in output if line.startswith("{") and line.endswith("}\n")]
        ending = ": ".join([ending, *[line.strip() for line in errors if "Error" in line][-1:]])

    checks = [record for record in records if "fault" in record]
    if failed := [check for check in checks if check["fault"]]:
        return Verdict(False, "{plan} on {case}: {fault}".format(**failed[0])), records
    if any("finished" in record for record in records):
        return Verdict(True, f"{len(checks)} products matched the reference"), records
    if records and "running" in records[-1]:
        return Verdict(False, f"{records[-1]['running']}: {ending}"), records
    return Verdict(False, ending, conclusive=False), records


def _identity(index: int) -> str:
    """Changes with the kind of card, the driver or the library."""
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    drivers = [(path, os.stat(path).st_size) for path in sorted(mapped) if "/libcuda.so" in path]
    card = torch.cuda.get_device_properties(index)
    facts = (card.name, card.major, card.minor, card.multi_processor_count, drivers)
    return hashlib.sha256(repr(facts).encode() + PATH.read_bytes()).hexdigest()[:32]


def _verdict_file(index: int) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "tcgen_ops", f"verdict-{_identity(index)}.json")


def _recall(index: int) -> Verdict | None:
    try:
        kept = json.loads(_verdict_file(index).read_text())
        return Verdict(kept["passed"] is True, str(kept["detail"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _keep(index: int, verdict: Verdict) -> None:
    # Without a writable cache, the next process checks again.
    with contextlib.suppress(OSError):
        path = _verdict_file(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(asdict(verdict)))
        draft.replace(path)


def adopt(index: int, verdict: Verdict) -> None:
    """Lets dispatch choose the FP4 x FP4 kernels on a device, or stops it."""
    native.trust_fp4(index, verdict.passed)
    _verdicts[index] = verdict


def recheck(index: int, full: bool = False) -> tuple[Verdict, list[dict[str, Any]]]:
    """Runs the check whatever is known already. Also returns the child's records."""
    try:
        verdict, records = _run_child(index, full)
    except OSError as error:
        verdict, records = Verdict(False, f"the check could not start: {error}", conclusive=False), []
    if verdict.conclusive:
        _keep(index, verdict)
    adopt(index, verdict)
    return verdict, records


def settle(index: int) -> Verdict:
    """The verdict on a device, from this process, the cache or a new check."""
    with _lock:
        if index not in _verdicts:
            verdict = _recall(index) or recheck(index)[0]
            adopt(index, verdict)
            if not verdict.passed:
                warnings.warn(
                    f"tcgen_ops: the FP4 x FP4 kernels did not pass their check on cuda:{index} ({verdict.detail}), so "
                    "layers run on the weight-only kernels. `tcgen doctor --full` checks again.",
                    stacklevel=2,
                )
        return _verdicts[index]
