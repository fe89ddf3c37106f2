import ctypes
import os
import shlex
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    """Calls a function of on_host.cpp by name."""
    here, path = Path(__file__).parent, tmp_path_factory.mktemp("host") / "on_host.so"
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{here.parents[1] / 'csrc'}"]
    subprocess.run([*shlex.split(os.environ.get("CXX", "c++")), *options, here / "on_host.cpp", "-o", path], check=True)
    library = ctypes.CDLL(str(path))

    def call(name, *values):
        function = getattr(library, name)
        function.restype = ctypes.c_uint64
        return function((ctypes.c_uint64 * len(values))(*values))

    return call
