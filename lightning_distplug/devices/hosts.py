"""Device strings that name hosts: which entry is this machine's, and how the machines find each other."""

import os
import socket
from collections.abc import Sequence

from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment

from lightning_distplug.devices.errors import DeviceError

_TORCHRUN_DEFAULT_PORT = 29500


def find_this_host(hosts: Sequence[str]) -> str:
    """Return the one of `hosts` that is this machine. Either name may lack the domain."""
    own = socket.gethostname().lower()
    if own in hosts:
        return own
    matches = [host for host in hosts if own.startswith(f"{host}.") or host.startswith(f"{own}.")]
    if len(matches) > 1:
        raise DeviceError(f"this host, {own!r}, could be {' or '.join(matches)}. Write its name as {own!r}.")
    if not matches:
        raise DeviceError(
            f"this host, {own!r}, is not named. The hosts named are {', '.join(hosts)}. "
            "Add an entry for it, or start the job on those."
        )
    return matches[0]


class HostListEnvironment(LightningEnvironment):
    """Machines started by hand: they meet at the first host, and are numbered in the order named.

    Lightning's own defaults make each of them node 0 on a port of its own, where it waits for the others in vain.
    `NODE_RANK`, `MASTER_ADDR` and `MASTER_PORT` still decide when they are set.
    """

    def __init__(self, hosts: Sequence[str]) -> None:
        super().__init__()
        self._first_host = hosts[0]
        self._position = hosts.index(find_this_host(hosts))

    @staticmethod
    def is_needed(hosts: Sequence[str], chosen: ClusterEnvironment | None) -> bool:
        """Tell whether there are several hosts and Lightning found no launcher, such as torchrun, that joins them."""
        return len(hosts) > 1 and type(chosen).__name__ == "LightningEnvironment"

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", self._first_host)

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", _TORCHRUN_DEFAULT_PORT))

    def node_rank(self) -> int:
        return super().node_rank() if "NODE_RANK" in os.environ or "GROUP_RANK" in os.environ else self._position
