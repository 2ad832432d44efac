"""The ranks that step one model together."""

import ipaddress
import os
from datetime import timedelta

import psutil
import torch
from torch import distributed
from torch.nn import functional

from heddle.core.config import RankPlacement
from heddle.core.errors import StartError

PACKET = 2048  # bytes; a message that fits, as a decoding step's does, takes one send
HEADER = 4


class ProcessGroup:
    """Gloo between CPUs, and NCCL between GPUs. One rank alone needs neither."""

    def __init__(self, place: RankPlacement, device: str = "cpu") -> None:
        self.place, self.rank, self.size = place, place.rank, place.ranks
        self.device = torch.device(f"cuda:{place.rank - place.first_local}" if device == "cuda" else device)
        if device == "cuda":
            torch.cuda.set_device(self.device)
        if self.size == 1:
            return
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if place.local_count == place.ranks or variable not in os.environ:  # one host keeps to loopback
                os.environ[variable] = _interface_of(place.address)
        # Given no socket, the store would listen on every address.
        store = distributed.TCPStore(
            *place.store, self.size, is_master=self.rank == 0, master_listen_fd=place.store_socket
        )
        # An idle rank waits for as long as nobody asks anything. Noticing a hang is the supervisor's job.
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        distributed.init_process_group(backend, None, timedelta(days=3650), self.size, self.rank, store)

    def all_min(self, number: int) -> int:
        """The least of every rank's number. No rank returns before all have called."""
        if self.size > 1:
            distributed.all_reduce(tensor := torch.tensor([number]), distributed.ReduceOp.MIN)
            return int(tensor)
        return number

    def all_reduce(self, x: torch.Tensor) -> None:
        """In place, and in rank order. A ring all-reduce adds in an order that depends on the batch."""
        if self.size > 1 and len(x):
            first, *others = self._from_all(x.contiguous())
            x.copy_(sum(others, first))

    def join(self, x: torch.Tensor, widths: list[int]) -> torch.Tensor:
        """Each rank's columns side by side, on rank 0. The others get their own back."""
        if self.size == 1:
            return x
        own = functional.pad(x, (0, max(widths) - x.shape[1]))
        parts = [] if self.rank else [torch.empty_like(own) for _ in widths]
        distributed.gather(own, parts or None, 0)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1) if parts else x

    def broadcast(self, x: torch.Tensor) -> None:
        """In place, from rank 0."""
        if self.size > 1:
            distributed.broadcast(x, 0)

    def announce(self, message: bytes) -> None:
        """From rank 0 to each of the others."""
        data = bytearray((len(message).to_bytes(HEADER) + message).ljust(PACKET))
        tensor = torch.frombuffer(data, dtype=torch.uint8)
        for rank in range(1, self.size):
            distributed.send(tensor[:PACKET], rank)
            if len(data) > PACKET:
                distributed.send(tensor[PACKET:], rank)

    def listen(self) -> bytes:
        """Sleeps until rank 0 announces something."""
        data = self._receive(PACKET)
        if (end := HEADER + int.from_bytes(data[:HEADER])) > PACKET:
            data += self._receive(end - PACKET)
        return data[HEADER:end]

    def _receive(self, size: int) -> bytes:
        distributed.recv(tensor := torch.empty(size, dtype=torch.uint8), 0)
        return tensor.numpy().tobytes()

    def _from_all(self, x: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        distributed.all_gather(parts, x)
        return parts


def _interface_of(address: str) -> str:
    """Left to themselves, Gloo and NCCL listen wherever the host's name points."""
    if ipaddress.ip_address(address).is_loopback:
        address = "127.0.0.1"
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise StartError(f"No network interface has the address {address}: name one in GLOO_SOCKET_IFNAME.")
