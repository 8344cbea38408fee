"""Turns the fields of an options class into command-line flags, and reads them from YAML."""

import argparse
import dataclasses
import json
import sys
import typing
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from fastdeploy_mtp.config import MEDIA_KINDS, EngineConfig, refuse_unknown
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import read_text

ENGINE_OPTIONS = [field.name for field in dataclasses.fields(EngineConfig)]
DEVICE_OPTIONS = ["backend", "cpu_isa", "num_threads"]
_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"]}
_WITH_UNITS = ("max_model_len", "max_num_batched_tokens")
# As in --limit-mm-per-prompt.image 4, with the type of each value
_DOTTED_KEYS: dict[str, dict[str, type]] = {
    "limit_mm_per_prompt": dict.fromkeys(MEDIA_KINDS, int),
    "speculative_config": {"model": str, "method": str, "num_speculative_tokens": int},
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _length(text: str) -> int | str:
    """EngineConfig reads one such as 4k."""
    return int(text) if text.isdecimal() else text


class Parser(argparse.ArgumentParser):
    """Raises InputError, and takes underscores for hyphens as FastDeploy and vLLM do."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["allow_abbrev"] = False
        super().__init__(*args, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        known, words = self._option_string_actions, []
        for word in sys.argv[1:] if args is None else args:
            name, equals, value = word.partition("=")
            hyphenated = name.replace("_", "-")
            words.append(hyphenated + equals + value if hyphenated in known else word)
        parsed, rest = super().parse_known_args(words, namespace)
        flags = [word.partition("=")[0] for word in rest if word.startswith("--")]
        if len(flags) > 1:
            self.error(f"the flags {', '.join(flags)} are not supported")
        refuse_unknown("flag", flags, list(known), f"See `{self.prog} --help`.")
        if rest:
            self.error(f"{rest[0]!r:.12} follows no flag; repeat a flag for several values")
        return parsed, rest

    def read_yaml(self, path: Path) -> argparse.Namespace:
        """The file's keys are flags without their dashes."""
        values = self.parse_args([])
        seen: set[str] = set()
        for line, name, value in _yaml_entries(path):
            try:
                if flag(name) in (*seen, "--config"):
                    raise InputError(f"{name} is given twice")
                seen.add(flag(name))
                self.parse_args(_as_words(name, value), values)
            except InputError as error:
                raise InputError(f"{path}, line {line}: {error}") from None
        return values


class _SetKey(argparse.Action):
    """Sets one key of an option whose value is a JSON object."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        try:
            merged = json.loads(getattr(namespace, self.dest) or "{}") | {self.const: values}
        except (ValueError, TypeError):
            parser.error(f"{flag(self.dest)} is not a JSON object")
        setattr(namespace, self.dest, json.dumps(merged))


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    options: type,
    names: Collection[str] | None = None,
    required: Collection[str] = (),
) -> None:
    """A flag that is not given is None."""
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(options):
        if names is not None and field.name not in names:
            continue
        kind: Any = (typing.get_args(field.type) or [field.type])[0]
        how: dict[str, Any] = {"type": kind if kind in (int, float) else str}
        if field.name in _WITH_UNITS:
            how["type"] = _length
        if typing.get_origin(field.type) is tuple:
            how["action"] = "append"
        if field.metadata.get("takes_several"):
            how |= {"action": "extend", "nargs": "+"}
        shown_default = isinstance(field.default, str | int | float)
        group.add_argument(
            flag(field.name),
            *_SHORT_FLAGS.get(field.name, ()),
            required=field.name in required,
            help=field.metadata["help"] + f" (default: {field.default})" * shown_default,
            **({"action": argparse.BooleanOptionalAction} if kind is bool else how),
        )
        for key, kind in _DOTTED_KEYS.get(field.name, {}).items():
            dotted, hidden = f"{flag(field.name)}.{key}", argparse.SUPPRESS
            group.add_argument(
                dotted, action=_SetKey, dest=field.name, const=key, type=kind, help=hidden
            )


def add_engine_flags(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    add_flags(parser, "engine options", EngineConfig, names, required=["model"])


def given(args: argparse.Namespace, names: Collection[str] = ENGINE_OPTIONS) -> dict[str, Any]:
    return {key: value for key, value in vars(args).items() if key in names and value is not None}


def _yaml_entries(path: Path) -> list[tuple[int, str, Any]]:
    text = read_text(path)
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise yaml.MarkedYAMLError(None, None, "expected `option: value`", root.start_mark)
        return [
            (key.start_mark.line + 1, str(key.value), _yaml_value(loader, value))
            for key, value in root.value
        ]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


def _yaml_value(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_yaml_value(loader, each) for each in node.value]
    if isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float", ":timestamp")):
        return node.value  # as written, so that a key of 0123 or a name of 1.10 is kept
    return loader.construct_object(node, deep=True)


def _as_words(name: str, value: Any) -> Sequence[str]:
    if value is None:
        if name.replace("-", "_") == "api_key":
            raise InputError("api_key is empty")
        return []
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if isinstance(value, list):
        return [word for each in value for word in _as_words(name, each)]
    return [f"{flag(name)}={json.dumps(value, default=str) if isinstance(value, dict) else value}"]
