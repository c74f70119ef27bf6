"""Lets a Trainer from either Lightning namespace run on the simulated device."""

import functools

from tests.simgpu.device import DEVICE


@functools.cache
def sim_accelerator(lightning):
    """Return the accelerator class for `lightning.pytorch` or for `pytorch_lightning`."""

    class SimAccelerator(lightning.accelerators.Accelerator):
        """Each rank sees its own device as `sim:0`, as under a launcher that shows each process one GPU."""

        def setup_device(self, device): ...

        def teardown(self): ...

        @staticmethod
        def parse_devices(devices):
            return int(devices)

        @staticmethod
        def get_parallel_devices(devices):
            return [DEVICE] * devices

        @staticmethod
        def auto_device_count():
            return 1

        @staticmethod
        def is_available():
            return True

        @staticmethod
        def name():
            return "sim"

    # With device ids, Lightning builds DDP on a CUDA stream, whatever the device.
    ddp = lightning.strategies.DDPStrategy
    device_ids = ddp.determine_ddp_device_ids
    ddp.determine_ddp_device_ids = lambda self: None if self.root_device == DEVICE else device_ids(self)
    # Lightning 2.5 takes gloo for any device but CUDA.
    backend = ddp._get_process_group_backend
    ddp._get_process_group_backend = lambda self: backend(self) if self.root_device != DEVICE else "simccl"
    return SimAccelerator
