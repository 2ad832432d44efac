"""The process group of a model's tensor-parallel ranks, and its collectives. The sum itself is in `all_reduce.py`."""

import ipaddress
import os
from datetime import timedelta

import psutil
import torch
from torch import distributed
from torch.nn import functional

from heddle.core.config import RankPlacement
from heddle.core.distributed.all_reduce import all_reduce_in_rank_order
from heddle.core.errors import StartError

PACKET_BYTES = 2048  # a message that fits in one packet, as a decode step's does, takes one send
LENGTH_BYTES = 4  # a message begins with its length
# An idle rank waits for as long as no request comes, and a rank that has loaded waits for the slowest: NCCL's first
# collective reads the store. Noticing a hang is the supervisor's job.
COLLECTIVE_TIMEOUT = timedelta(days=3650)
STORE_TIMEOUT = timedelta(days=20)  # its milliseconds have to fit in an int


class ProcessGroup:
    """Uses Gloo between CPUs, and NCCL between GPUs. One rank alone needs neither."""

    def __init__(self, place: RankPlacement, device: str = "cpu") -> None:
        self.place = place
        self.rank = place.rank
        self.size = place.ranks
        self.device = torch.device(f"cuda:{place.local_rank}" if device == "cuda" else device)
        if device == "cuda":
            torch.cuda.set_device(self.device)
        if self.size > 1:
            _init_process_group(place, "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")

    def all_min(self, number: int) -> int:
        """The least of every rank's number. No rank returns before all have called, so it is a barrier too."""
        if self.size == 1:
            return number
        tensor = torch.tensor([number])
        distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return int(tensor)

    def all_reduce(self, x: torch.Tensor) -> None:
        """Replaces `x` with the sum of every rank's `x`."""
        if self.size > 1 and len(x):
            all_reduce_in_rank_order(x, self.size)

    def gather_shards(self, x: torch.Tensor, widths: list[int]) -> torch.Tensor:
        """Gathers each rank's columns side by side on rank 0. The other ranks get their own back."""
        if self.size == 1:
            return x
        padded = functional.pad(x, (0, max(widths) - x.shape[1]))
        if self.rank != 0:
            distributed.gather(padded, None, 0)
            return x
        parts = [torch.empty_like(padded) for _ in widths]
        distributed.gather(padded, parts, 0)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def broadcast(self, x: torch.Tensor) -> None:
        """Replaces `x` with rank 0's `x`."""
        if self.size > 1:
            distributed.broadcast(x, 0)

    def send_message(self, message: bytes) -> None:
        """Sends from rank 0 to each of the others."""
        data = bytearray((len(message).to_bytes(LENGTH_BYTES) + message).ljust(PACKET_BYTES))
        tensor = torch.frombuffer(data, dtype=torch.uint8)
        for rank in range(1, self.size):
            distributed.send(tensor[:PACKET_BYTES], rank)
            if len(data) > PACKET_BYTES:
                distributed.send(tensor[PACKET_BYTES:], rank)

    def receive_message(self) -> bytes:
        """Sleeps until rank 0 sends a message."""
        data = _receive_from_rank_0(PACKET_BYTES)
        end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES])
        if end > PACKET_BYTES:
            data += _receive_from_rank_0(end - PACKET_BYTES)
        return data[LENGTH_BYTES:end]


def _receive_from_rank_0(size: int) -> bytes:
    tensor = torch.empty(size, dtype=torch.uint8)
    distributed.recv(tensor, 0)
    return tensor.numpy().tobytes()


def _init_process_group(place: RankPlacement, transport: str) -> None:
    on_one_host = place.local_count == place.ranks
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if on_one_host or variable not in os.environ:  # one host keeps to loopback, whatever the variable says
            os.environ[variable] = _interface_of(place.address)
    # Given no socket, the store would listen on every address.
    store = distributed.TCPStore(
        *place.store, place.ranks, is_master=place.rank == 0, timeout=STORE_TIMEOUT, master_listen_fd=place.store_socket
    )
    distributed.init_process_group(
        transport, timeout=COLLECTIVE_TIMEOUT, world_size=place.ranks, rank=place.rank, store=store
    )


def _interface_of(address: str) -> str:
    """The network interface to bind. Without one, Gloo and NCCL listen wherever the host's name points."""
    if ipaddress.ip_address(address).is_loopback:
        address = "127.0.0.1"
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    raise StartError(f"No network interface has the address {address}: name one in GLOO_SOCKET_IFNAME.")
