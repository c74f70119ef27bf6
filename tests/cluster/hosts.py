"""Hosts of their own on this machine: network namespaces, joined by a bridge and to nothing else."""

import ctypes
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager

import pytest

INTERFACE = "wire0"
_OWN_HOST_NAME, _NETWORK = 0x04000000, 0x40000000  # CLONE_NEWUTS and CLONE_NEWNET


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, timeout=30)


def address_of(host, version=4):
    return f"10.0.0.{host + 1}" if version == 4 else f"fd00::{host + 1}"


@contextmanager
def namespace(name):
    try:
        ip(f"netns add {name}")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"cannot make a network namespace: {error.stderr.decode().strip()}")
    try:
        yield name
    finally:
        ip(f"netns delete {name}")


@contextmanager
def hosts(count, version=4):
    """Yield the hosts' names."""
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    prefix = f"distplug{os.getpid()}"
    with ExitStack() as stack:
        switch = stack.enter_context(namespace(f"{prefix}-switch"))
        ip(f"-n {switch} link add bridge0 up type bridge")
        names = [stack.enter_context(namespace(f"{prefix}-{host}")) for host in range(count)]
        for host, name in enumerate(names):
            ip(f"-n {switch} link add port{host} up master bridge0 type veth peer {INTERFACE} netns {name}")
            mask = "24" if version == 4 else "64 nodad"
            ip(f"-n {name} address add dev {INTERFACE} {address_of(host, version)}/{mask}")
            ip(f"-n {name} link set {INTERFACE} up")
            ip(f"-n {name} link set lo up")
        yield names


def move_to(name, host_name):
    """Give this process that host's network, a host name, and a temporary folder that no other process finds."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{name}") as file:
        if libc.setns(file.fileno(), _NETWORK) or libc.unshare(_OWN_HOST_NAME):
            raise OSError(ctypes.get_errno(), f"Cannot move to {name}")
    socket.sethostname(host_name)
    tempfile.tempdir = f"/proc/self/fd/{os.open(tempfile.mkdtemp(dir='.'), os.O_RDONLY)}"
