"""Compiles device.cpp once for each version of it and of torch, without loading it."""

import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

_SOURCE = Path(__file__).with_name("device.cpp")
_TORCH = Path(torch.__file__).parent
_ABI = int(torch.compiled_with_cxx11_abi())


def library_path():
    key = hashlib.sha256(f"{torch.__version__} {_ABI} {_SOURCE.read_text()}".encode()).hexdigest()[:16]
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning-distplug" / f"simgpu-{key}.so"


@functools.cache
def build():
    """Make sure that the library exists. Return why it cannot, or `None`."""
    library = library_path()
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if library.exists():
            return None
        compiler = os.environ.get("CXX", "c++")
        if shutil.which(compiler) is None:
            return f"there is no C++ compiler named {compiler!r}"
        unfinished = library.with_suffix(".part")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={_ABI}"]
        paths = [f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}"]
        command = [compiler, *flags, *paths, _SOURCE, "-lc10", "-ltorch_cpu", "-o", unfinished]
        result = subprocess.run(command, capture_output=True, text=True, timeout=900)
        if result.returncode:
            errors = [line for line in result.stderr.splitlines() if "error" in line] or [result.stderr]
            return f"device.cpp does not build on torch {torch.__version__}: {errors[0]}"
        unfinished.rename(library)
        return None
