"""Make ranks on one machine take the host plane of other jobs."""

import os

from lightning_distplug.collectives.transport import listeners, socket_mesh

HOST_PLANES = ["Unix", "TCP", "gloo"]  # of one machine, of several, and of more ranks than sockets serve


def use_host_plane(name):
    """Call on every rank, before the first collective of ours."""
    socket_mesh.WAYS = {"Unix": [listeners.on_this_machine], "TCP": [listeners.on_gloos_network], "gloo": []}[name]
    if name == "TCP":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
