"""Where a rank listens, and which ranks count as being on its host."""

import hashlib
import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

from smalti.distributed.errors import UsageError


def split_address(address: str) -> tuple[str, int]:
    host, _, port = str(address).strip().rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise UsageError(f"an address has the form HOST:PORT, and {address!r} does not")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(split_address(address)[0]).is_loopback


def route_to(hosts: list[str]) -> str:
    """The local address from which the first usable one of `hosts` is reached, else loopback. Sends nothing."""
    for host in hosts:
        with suppress(OSError):
            family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    return "127.0.0.1"


def host_identity(label: str | None) -> str:
    """The same for processes that can reach, and would accept, each other's abstract Unix sockets."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    kernel = boot.read_text() if boot.exists() else socket.gethostname()
    network = Path("/proc/self/ns/net")
    facts = repr((kernel, network.stat().st_ino if network.exists() else 0, os.geteuid(), label))
    return f"{(label or socket.gethostname())[:48]}/{hashlib.sha256(facts.encode()).hexdigest()[:12]}"


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if ipaddress.ip_address(address[0]).is_unspecified:
            raise UsageError(f"the other ranks cannot call {host}: give the address of one interface")
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on {join_address(host, port)}: {error}") from error
