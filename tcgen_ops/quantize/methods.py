"""The quantization methods by name; and the simplest one."""

from collections.abc import Iterator
from dataclasses import replace

from tcgen_ops import formats, ops
from tcgen_ops.quantize.calibration import Calibrated
from tcgen_ops.quantize.calibration.text import Text
from tcgen_ops.quantize.job import Job, Method, Result, shared_amax
from tcgen_ops.quantize.search import search_scales


def round_to_nearest(job: Job) -> Iterator[Result]:
    for group in job.groups:
        weights = [job.read(matrix) for matrix in group]
        scale = formats.global_scale_for(shared_amax(group, weights))
        yield Result({m: ops.quantize(w, job.format, scale) for m, w in zip(group, weights, strict=True)})


METHODS: dict[str, Method] = {"rtn": round_to_nearest, "search": search_scales, "calibrated": Calibrated()}
DEFAULT_METHOD = "search"


def get_method(method: str | Method) -> Method:
    if callable(method):
        return method
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    return METHODS[method]


def choose_method(method: str | Method | None, calibration: Text | None) -> Method:
    """With no `method`, the best one for what is given."""
    chosen = get_method(method or (DEFAULT_METHOD if calibration is None else "calibrated"))
    if calibration is None:
        return chosen
    if not isinstance(chosen, Calibrated):
        raise ValueError(f"the method {method!r} takes no calibration text; use 'calibrated'")
    return replace(chosen, text=calibration)


def run(method: Method, job: Job) -> Iterator[Result]:
    """`method`'s results, with an error at the end unless they cover the job."""
    waiting = dict.fromkeys(matrix for group in job.groups for matrix in group)
    for result in method(job):
        for matrix in result.weights:
            del waiting[matrix]
        yield result
    if waiting:
        raise RuntimeError(f"the quantization method gave no weights for {next(iter(waiting)).name}")
