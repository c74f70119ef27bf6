"""Loads the library that `build` made, and registers it with torch as the device type `sim`."""

import time
import types
from contextlib import nullcontext

import torch

from tests.simgpu.build import library_path

torch.ops.load_library(library_path())
torch.utils.rename_privateuse1_backend("sim")

# In torch 2.6, an op with no derivative, such as a collective, cannot get past autograd on a third party's device.
if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):
    _past_autograd = torch.library.Library("_", "IMPL")
    _past_autograd.fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")

DEVICE = torch.device("sim", 0)
on_host = torch.ops.simgpu.on_host
host_syncs = torch.ops.simgpu.host_syncs
allocated_bytes = torch.ops.simgpu.allocated_bytes


def _with_device_random_state(function, *args):
    torch.ops.simgpu.swap_random_states()
    try:
        return function(*args)
    finally:
        torch.ops.simgpu.swap_random_states()


class Event:
    """As CUDA's. The simulated device works at once, so an event is reached as soon as it is recorded."""

    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self):
        self._seconds = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        assert self._is_timed and end._is_timed
        return 1000 * (end._seconds - self._seconds)


_generator = torch.default_generator
_module = types.ModuleType("torch.sim")
vars(_module).update(
    Event=Event,
    is_available=lambda: True,
    is_initialized=lambda: True,
    _initialized=True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=lambda device: None,
    device=lambda device: nullcontext(),
    synchronize=lambda device=None: torch.accelerator.synchronize(),
    manual_seed_all=lambda seed: _with_device_random_state(_generator.manual_seed, seed),
    get_rng_state=lambda device=None: _with_device_random_state(_generator.get_state),
    set_rng_state=lambda state, device=None: _with_device_random_state(_generator.set_state, state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
)
torch._register_device_module("sim", _module)
