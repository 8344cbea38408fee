"""OpenAI's batch files: a request on each line of one, and its result on a line of the other."""

import codecs
import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import decode_text
from fastdeploy_mtp.formats.versioned import write_whole

Json = dict[str, Any]
_ID_PREFIX = "batch_req_"


class BatchRequest(msgspec.Struct):
    custom_id: str | int
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
    body: Json
    method: Literal["POST"] = "POST"


class Line(NamedTuple):
    number: int
    result_id: str  # from the line and the options, so a result is reused only if both are the same
    custom_id: str | int | None
    request: BatchRequest | str  # or what is wrong with it

    def result(self, status: int, body: Json | None, problem: str | None = None) -> Json:
        response = {"status_code": status, "request_id": self.result_id, "body": body}
        error = {
            "code": str(status),
            "message": f"line {self.number}: {problem}",
            "line": self.number,
        }
        ids = {"id": self.result_id, "custom_id": self.custom_id}
        return ids | {"response": response, "error": error if problem else None}


def read_lines(path: Path, options: str) -> list[Line]:
    lines, first_uses = [], dict[str | int, int]()
    for number, text in enumerate(_split(path), 1):
        if not text.strip():
            continue
        custom_id, request = _parse(text)
        if custom_id is not None and (first := first_uses.setdefault(custom_id, number)) != number:
            request = f"line {first} has the same custom_id"
        digest = hashlib.sha256(f"{options}{isinstance(request, str) and number}".encode() + text)
        lines.append(Line(number, _ID_PREFIX + digest.hexdigest()[:32], custom_id, request))
    if not lines:
        raise InputError(f"{path} holds no requests")
    return lines


def _split(path: Path) -> list[bytes]:
    """As bytes, so that a line that is not UTF-8 fails alone."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = decode_text(data, str(path)).encode()
    return data.removeprefix(codecs.BOM_UTF8).splitlines()


def _parse(text: bytes) -> tuple[str | int | None, BatchRequest | str]:
    try:
        entry = json.loads(text.decode())
    except json.JSONDecodeError as error:
        return None, f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        return None, f"it is not JSON in UTF-8: {error}"
    custom_id = entry.get("custom_id") if isinstance(entry, dict) else None
    try:
        request = msgspec.convert(entry, BatchRequest)
    except msgspec.ValidationError as error:
        return custom_id if isinstance(custom_id, str | int) else None, str(error).replace("$.", "")
    return custom_id, "a batch cannot stream" if request.body.get("stream") else request


def earlier_results(path: Path) -> dict[str, bytes]:
    """Lines by their id. Only successes count, and a last line that was cut short does not."""
    results = {}
    for number, text in enumerate(lines := _split(path) if path.exists() else [], 1):
        try:
            result = json.loads(text)
            if not result["error"]:
                results[result["id"]] = text + b"\n"
        except (ValueError, KeyError, TypeError):
            is_cut = number == len(lines) and b'{"id": "'.startswith(text[:8])
            if text.strip() and not is_cut:
                raise InputError(
                    f"{path} would be overwritten, but its line {number} is not a batch's result"
                ) from None
    return results


def set_aside(path: Path) -> Path:
    """Under a name that is free, which is returned."""
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    return path.rename(next(each for each in names if not each.exists()))


def encode(result: Json) -> bytes:
    return json.dumps(result).encode() + b"\n"


def rewrite(path: Path, lines: Iterable[bytes]) -> None:
    write_whole(path, b"".join(lines))


@contextlib.contextmanager
def appending(path: Path) -> Iterator[Any]:
    try:
        with path.open("ab", buffering=0) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
