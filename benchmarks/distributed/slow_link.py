"""Puts a delay and a bandwidth limit on the two links of a two-stage pipeline's driver.

A relay in a process of its own holds the bytes back, so it needs neither root nor netem.
"""

import asyncio
import contextlib
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from msgspec.structs import replace

from fastdeploy_mtp.ipc.links import Links
from fastdeploy_mtp.ipc.stage_messages import Address


class Link(NamedTuple):
    delay_ms: float = 0.0
    megabits: float = math.inf

    def __str__(self) -> str:
        return f"{self.delay_ms:g} ms" + f", {self.megabits:g} Mbit/s" * (self.megabits < math.inf)

    def seconds_to_send(self, size: float) -> float:
        return 8e-6 * size / self.megabits


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, link: Link) -> None:
    loop, free_at = asyncio.get_running_loop(), 0.0
    while data := await source.read(1 << 20):
        free_at = max(free_at, loop.time()) + link.seconds_to_send(len(data))
        loop.call_at(free_at + link.delay_ms / 1000, sink.write, data)


def _relay(path: str, destination: str, link: Link) -> None:
    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_unix_connection(destination)
        with contextlib.suppress(ConnectionError):
            await asyncio.gather(_carry(reader, far_writer, link), _carry(far_reader, writer, link))

    async def serve() -> None:
        await (await asyncio.start_unix_server(join, path)).serve_forever()

    asyncio.run(serve())


@contextlib.contextmanager
def slowed(link: Link) -> Iterator[None]:
    """Applies to the engines that start within it, and ends their links on leaving."""
    listen, connect, relays = Links.listen, Links.connect, list[Any]()

    def detour(address: Address) -> Address:
        if link == Link():
            return address
        path = os.path.join(folder, str(len(relays)))
        arguments = path, address.endpoint.removeprefix("ipc://"), link
        relays.append(multiprocessing.get_context("spawn").Process(None, _relay, args=arguments))
        relays[-1].start()
        while not os.path.exists(path):
            time.sleep(0.01)
        return replace(address, endpoint=f"ipc://{path}")

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Links, "listen", lambda self, key: detour(listen(self, key))),
        mock.patch.object(Links, "connect", lambda self, to: connect(self, detour(to))),
    ):
        try:
            yield
        finally:
            for relay in relays:
                relay.kill()
