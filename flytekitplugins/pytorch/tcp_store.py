"""Listening sockets, and torch's `TCPStore`, at which the ranks rendezvous."""

from __future__ import annotations

import socket
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_LAUNCH_TIMEOUT_SECONDS = 1800  # torch's default timeout for the ranks of a new process group.
_launcher_stores: dict[tuple[str, int], TCPStore] = {}


def open_listener(loopback: bool, port: int = 0) -> socket.socket:
    """Open the socket here, because torch would listen on every interface, even in a local run."""
    if not loopback and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, backlog=socket.SOMAXCONN, dualstack_ipv6=True)
    return socket.create_server(("127.0.0.1" if loopback else "", port), backlog=socket.SOMAXCONN)


def start_store(listener: socket.socket, shared: bool = False) -> TCPStore:
    """Start a store that takes ownership of `listener`. With `shared`, rank 0 in this process reuses the store."""
    from torch.distributed import TCPStore

    port, descriptor = listener.getsockname()[1], listener.detach()
    return TCPStore(
        "localhost", port, is_master=True, wait_for_workers=False, multi_tenant=shared, master_listen_fd=descriptor
    )


def connect_store(host: str, port: int, timeout: float) -> TCPStore:
    from torch.distributed import TCPStore

    return TCPStore(host, port, timeout=timedelta(seconds=timeout))


def get_launcher_store(host: str, port: int, is_server: bool, timeout: float = _LAUNCH_TIMEOUT_SECONDS) -> TCPStore:
    """Return the store at an external launcher's address.

    It stays open until this process exits, because a peer may still be using it.
    """
    if (host, port) not in _launcher_stores:
        store = (
            start_store(open_listener(host == "localhost", port)) if is_server else connect_store(host, port, timeout)
        )
        _launcher_stores[host, port] = store
    _launcher_stores[host, port].set_timeout(timedelta(seconds=timeout))
    return _launcher_stores[host, port]
