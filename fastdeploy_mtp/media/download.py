"""Downloads an image, within limits on where from, how long and how much."""

import functools
import ssl
from collections.abc import Collection
from contextlib import aclosing

import anyio
import httpx
from anyio.from_thread import start_blocking_portal

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.media import limits

# A compressed body could grow without bound before it is counted.
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "fastdeploy-mtp"}


def download(url: str, hosts: Collection[str] | None) -> bytes:
    """`hosts` of None allows any."""
    # httpx limits only each read, so a trickle has to be cancelled. That needs an event loop, and
    # the portal's is in a thread of its own, since the caller's may have one running.
    with start_blocking_portal() as portal:
        return portal.call(_download_in_time, url, hosts)


async def _download_in_time(url: str, hosts: Collection[str] | None) -> bytes:
    client = httpx.AsyncClient(headers=_HEADERS, timeout=None, verify=_certificates())
    try:
        async with client:
            with anyio.fail_after(seconds := limits.MAX_DOWNLOAD_SECONDS):
                return await _follow(client, client.build_request("GET", url), hosts)
    except TimeoutError:
        raise InputError(f"its download took more than {seconds:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        reason = str(error) or type(error).__name__
        raise InputError(f"its download failed: {reason:.200}") from None


async def _follow(
    client: httpx.AsyncClient, request: httpx.Request, hosts: Collection[str] | None
) -> bytes:
    """httpx would follow redirects itself, but reads the whole body of each."""
    for redirects in range(limits.MAX_REDIRECTS + 1):
        _check_address(request.url, hosts, "it is redirected to" if redirects else "it is on")
        async with aclosing(await client.send(request, stream=True)) as response:
            if response.next_request is None:
                return await _read(response)
            request = response.next_request
    raise InputError(f"it is redirected more than {limits.MAX_REDIRECTS} times")


def _check_address(url: httpx.URL, hosts: Collection[str] | None, lead: str) -> None:
    if url.scheme not in ("http", "https") or (url.port or 0) not in range(1 << 16):
        raise InputError(f"{lead} an address that is not a valid http or https URL")
    if hosts is not None and url.host not in hosts and url.raw_host.decode() not in hosts:
        raise InputError(f"{lead} {url.host!r:.200}, which is not among --allowed-media-domains")


async def _read(response: httpx.Response) -> bytes:
    if not response.is_success:
        raise InputError(f"its download failed with status {response.status_code}")
    declared = response.headers.get("content-length", "")
    limits.check_bytes(int(declared) if declared.isdecimal() else 0)
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        limits.check_bytes(len(body))
    return bytes(body)


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
