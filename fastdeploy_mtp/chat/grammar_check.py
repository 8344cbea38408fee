"""Tries grammars in a child process before the worker sees them."""

import functools
import json
import os
import subprocess
import sys

from fastdeploy_mtp.chat import grammar_child
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.ipc.process import import_path


class Refused(Exception):
    """llguidance cannot compile the grammar, and this is why."""


def check_grammar(definition: str) -> str:
    """Returns the definition for the worker."""
    [(passed, result)] = _compile((definition,))
    if not passed:
        raise Refused(result)
    return result


def find_unusable(schemas: set[str]) -> set[str]:
    """Those that llguidance cannot compile, of JSON schemas given as text."""
    ordered = sorted(schemas)
    outcomes = _compile(tuple(f'{{"grammars": [{{"json_schema": {each}}}]}}' for each in ordered))
    return {schema for schema, (passed, _) in zip(ordered, outcomes, strict=True) if not passed}


def _compile(definitions: tuple[str, ...]) -> list[tuple[bool, str]]:
    if (outcomes := _run_child(definitions) if definitions else []) is None:
        raise InputError("the grammar or schema is too large or too deeply nested to compile")
    return outcomes


@functools.lru_cache(256)
def _run_child(definitions: tuple[str, ...]) -> list[tuple[bool, str]] | None:
    done = subprocess.run(
        [sys.executable, "-m", grammar_child.__name__],
        input=json.dumps(definitions).encode(),
        capture_output=True,
        cwd="/",
        env={**os.environ, "PYTHONPATH": import_path()},
        start_new_session=True,
    )
    return None if done.returncode else json.loads(done.stdout)
