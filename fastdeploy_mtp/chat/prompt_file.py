"""Reads a file of prompts."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from fastdeploy_mtp.chat.messages import Message, read_messages
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import read_text


class Entry(NamedTuple):
    messages: list[Message]
    category: str = ""


def read_prompts(path: Path) -> list[list[Message]]:
    return [entry.messages for entry in read_entries(path)]


def read_entries(path: Path) -> list[Entry]:
    """One chat per entry of a .json list, per line of a .jsonl file, or per line of plain text."""
    text = read_text(path)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line]
    if not lines or "".join(text.split()) == "[]":
        raise InputError(f"{path} holds no prompts")
    suffix = path.suffix.lower()
    if suffix == ".json" and text.lstrip().startswith("["):
        entries = enumerate(_parse(text, str(path)), 1)
        return [_entry(entry, f"{path}, entry {number}") for number, entry in entries]
    if suffix in (".json", ".jsonl", ".ndjson") or lines[0][1].startswith('{"'):
        places = [(f"{path}, line {number}", line) for number, line in lines]
        return [_entry(_parse(line, place), place) for place, line in places]
    return [_entry(line, str(path)) for _, line in lines]


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{place} is not valid JSON: {error}") from None


def _entry(entry: Any, place: str) -> Entry:
    messages = _chat(entry, place)
    try:
        read_messages(messages)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    return Entry(messages, str(entry.get("category") or "") if isinstance(entry, dict) else "")


def _chat(entry: Any, place: str) -> list[Message]:
    if isinstance(entry, dict):
        if isinstance(entry.get("messages"), list):
            messages = entry["messages"]
            # Fine-tuning data ends with the answer, which is no part of the prompt.
            while (
                messages
                and isinstance(last := messages[-1], dict)
                and last.get("role") == "assistant"
            ):
                messages.pop()
            return messages
        turns = entry.get("turns")
        if isinstance(shared := entry.get("conversations"), list):  # ShareGPT's form
            said = (each for each in shared if isinstance(each, dict))
            turns = [each.get("value") for each in said if each.get("from") != "system"]
        entry = turns[0] if isinstance(turns, list) and turns else entry.get("prompt")
    if not isinstance(entry, str) or not entry.strip():
        raise InputError(
            f'{place} needs a string, or an object with "prompt", "messages" or "turns"'
        )
    return [{"role": "user", "content": entry}]
