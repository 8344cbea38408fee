"""Asks the back end how much memory the workers would find, before any of them is started.

Each answer comes from a process of its own, since a front end must not load Paddle.
"""

import contextlib
import warnings

from fastdeploy_mtp import host
from fastdeploy_mtp.backend import create_backend
from fastdeploy_mtp.config import EngineConfig
from fastdeploy_mtp.ipc.messages import Message
from fastdeploy_mtp.ipc.process import SINGLE_THREADED, Channel, Child, run_child


class _Question(Message):
    config: EngineConfig
    device: int


class _Answer(Message):
    available: int


def memory_of_workers(config: EngineConfig) -> int:
    """Bytes, over all workers, if they ran on this machine."""
    with contextlib.ExitStack() as stack:
        children = []
        for device in range(config.num_workers):
            children.append(child := Child("memory check", __name__, _Answer, SINGLE_THREADED))
            stack.callback(child.close)
            child.channel.send(_Question(config, device))
        return sum(child.receive().available for child in children)


def _answer(parent: Channel) -> None:
    warnings.filterwarnings("ignore", "No ccache found")  # Paddle says this on import.
    question = parent.receive()
    host.seat = host.Seat(question.device, question.config.num_workers)
    parent.send(_Answer(create_backend(question.config).available_memory()))


if __name__ == "__main__":
    run_child(_Question, _answer)
