"""Asking about cards that are not present: their facts, and the machine code that was built for them."""

import os
import shutil
import subprocess
from importlib.util import find_spec

import pytest

from tcgen_ops import ops
from tcgen_ops.ops import library


def imagined(sm, sms, smem_kib, memory_gb_per_s, clock_mhz):
    clusters = tuple(sms // size * size for size in range(1, 9))
    return ops.Card(sm, sm, True, sms, smem_kib * 1024, memory_gb_per_s, clock_mhz, clusters)


def cuobjdump(*options):
    from_pypi = (spec := find_spec("nvidia")) and spec.submodule_search_locations
    path = os.pathsep.join([*(f"{folder}/cu13/bin" for folder in from_pypi or []), os.environ["PATH"]])
    if not (shutil.which("cuobjdump", path=path) and shutil.which("nvdisasm", path=path)):
        pytest.skip("needs cuobjdump and nvdisasm")
    command = ["cuobjdump", *options, library.PATH]
    return subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True).stdout
