"""Sums over the workers that share a layer, through paddle.distributed."""

import contextlib
import io
import os
import time

import paddle
import psutil

from fastdeploy_mtp.backend import Rendezvous

_LIBRARIES = {"cpu": "gloo", "gpu": "nccl", "xpu": "bkcl"}
_MEETING_SECONDS = 120
_HEAD_START_SECONDS = 0.2  # A rank that comes before the first sleeps for 3 s.


def join(rendezvous: Rendezvous) -> None:
    """Uses the library of Paddle's current device."""
    kind, _, index = paddle.get_device().partition(":")
    first = f"{rendezvous.first_host}:{rendezvous.port}"
    for name in ("MASTER_ADDR", "MASTER_PORT"):  # A launcher's would override ours.
        os.environ.pop(name, None)
    os.environ.update(
        {
            "PADDLE_DISTRI_BACKEND": _LIBRARIES.get(kind, "xccl"),
            "PADDLE_TRAINER_ID": str(rendezvous.rank),
            "PADDLE_TRAINERS_NUM": str(rendezvous.size),
            "PADDLE_MASTER": first,
            "PADDLE_TRAINER_ENDPOINTS": first,
            "PADDLE_CURRENT_ENDPOINT": f"{rendezvous.own_host}:0",
            "FLAGS_stop_check_timeout": str(_MEETING_SECONDS),
            f"FLAGS_selected_{kind}s": index,
        }
    )
    # Ranks capture their graphs at different times, so capturing must not wait for the others.
    for name in ("NCCL_RUNTIME_CONNECT", "NCCL_GRAPH_REGISTER"):
        os.environ.setdefault(name, "0")
    # Each would otherwise choose an interface by the host's name, or by a rule of its own.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == rendezvous.own_host for each in addresses):
            for library in _LIBRARIES.values():
                os.environ.setdefault(f"{library.upper()}_SOCKET_IFNAME", interface)
    time.sleep(_HEAD_START_SECONDS * bool(rendezvous.rank))
    with contextlib.redirect_stderr(io.StringIO()):  # It prints a banner about its flags.
        paddle.distributed.init_parallel_env()


def gather(own: paddle.Tensor, everyones: paddle.Tensor) -> None:
    """An all-reduce would add in an order that depends on where a value lies."""
    paddle.distributed.stream.all_gather(everyones, own, use_calc_stream=own.place.is_gpu_place())


def ordered_sum(own: paddle.Tensor) -> paddle.Tensor:
    size = paddle.distributed.get_world_size()
    gather(own, everyones := paddle.empty([size * own.shape[0], *own.shape[1:]], own.dtype))
    first, *others = everyones.split(size)
    return sum(others, first)
