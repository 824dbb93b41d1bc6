"""The process that hosts a round's store. It is not a rank, so the store outlives rank 0, as it does under torchrun."""

import signal
import socket
from collections.abc import Mapping

from ..tcp_store import start_store
from .environment import raise_descriptor_limit


def main(_: str, descriptors: Mapping[str, int], __: object) -> None:
    """The fork server calls this in a new process, which the supervisor kills when the round is over."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The ranks may need the store while they save.
    raise_descriptor_limit()
    with socket.socket(fileno=descriptors["listener"]) as listener:
        store = start_store(listener)
    while store:
        signal.pause()
