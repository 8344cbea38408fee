"""JSON schemas: what they say about a value, and how much of that a grammar can enforce."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from fastdeploy_mtp.errors import InputError

MAX_SCHEMA_DEPTH = 60
MAX_OPTIONAL_PROPERTIES = 1000
WAY_OUT = (
    'To skip what cannot be enforced, give the schema in a tool or response_format with "strict": '
    "false, or in GuidedDecodingParams with strict=False"
)
Json = dict[str, Any]

# With one way to space JSON, a model cannot fill its answer with blanks, and more is forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance fails on wider bounds, such as those of int64. Narrower ones keep the output valid.
_LOWEST = dict.fromkeys(["minimum", "exclusiveMinimum"], -(10**18))
_HIGHEST = {"maximum": 10**18, "exclusiveMaximum": 10**18, "maxLength": 2**31}
_HOLDS_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$comment", "$defs", "definitions", "discriminator", "nullable"),
}
TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_TYPE_OF = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_MOST_STEPS = 1000  # through references and unions, which may form cycles


@dataclass(frozen=True)
class Schema:
    """One that is not strict has what cannot be enforced skipped. A strict one is refused."""

    body: Mapping[str, Any]
    is_strict: bool = False
    document: Mapping[str, Any] | None = None  # what references point into, if not the body

    @property
    def required(self) -> list[str]:
        names = self.body.get("required")
        return [each for each in names if isinstance(each, str)] if isinstance(names, list) else []

    @property
    def values(self) -> list[Any] | None:
        """All that it allows, if it lists them."""
        values = [self.body["const"]] if "const" in self.body else self.body.get("enum")
        return values if isinstance(values, list) else None

    @property
    def allows_any_key(self) -> bool:
        return "properties" not in self.body and self.body.get("additionalProperties") is not False

    def key_names(self) -> list[str]:
        properties = _mapping(self.body.get("properties"))
        return list(
            dict.fromkeys([*(k for k, v in properties.items() if v is not False), *self.required])
        )

    def member(self, key: str) -> "Schema":
        """For the value of an object's key."""
        for each in self._branches():
            if key in (properties := _mapping(each.body.get("properties"))):
                return self._inner(properties[key])
        return self._inner(self.resolved().body.get("additionalProperties"))

    def items(self) -> tuple[list["Schema"], "Schema"]:
        """For the first items of an array, and for all the others."""
        prefix, rest = self.body.get("prefixItems"), self.body.get("items")
        if isinstance(rest, list):  # as drafts before 2020 wrote it
            prefix, rest = rest, None
        return list(map(self._inner, prefix if isinstance(prefix, list) else [])), self._inner(rest)

    def union(self) -> list["Schema"]:
        """Its alternatives, if it has any, with the keywords that they share."""
        shared = dict(self.body)
        union = shared.pop("anyOf", None) or shared.pop("oneOf", None)
        branches = union if isinstance(union, list) else []
        return [self._inner(shared | _mapping(each)) for each in branches]

    def resolved(self) -> "Schema":
        """With any reference followed."""
        body = self.body
        for _ in range(MAX_SCHEMA_DEPTH):
            if isinstance(parts := body.get("allOf"), list) and len(parts) == 1:
                keyword, target = "allOf", parts[0]
            elif (target := self._follow(body.get("$ref"))) is not None:
                keyword = "$ref"
            else:
                break
            body = {**_mapping(target), **{k: v for k, v in body.items() if k != keyword}}
        return self._inner(body)

    def types(self) -> set[str]:
        """Empty if any type will do."""
        each_types = [each._own_types() for each in self._branches()]
        return set().union(*each_types) if all(each_types) else set()

    def split_strings(self) -> tuple[list["Schema"], "Schema | None"]:
        """The branches that allow strings, and a schema for all other values."""
        strings, others = [], []
        for each in self._branches():
            types = each._own_types() or {"string"}  # Unquoted, any value reads as a string too.
            strings += [each] * ("string" in types)
            if rest := sorted(types - {"string"}):
                others.append({**each.body, "type": rest})
        return strings, self._inner({"anyOf": others}) if others else None

    def cannot_enforce(self, what: str) -> None:
        if self.is_strict:
            raise InputError(f"the schema's {what} cannot be enforced. {WAY_OUT}")

    def refuse_other_keywords(self, enforced: Collection[str], place: str) -> None:
        for keyword in self.body:
            if keyword not in (*enforced, *_ANNOTATIONS) and not keyword.startswith("x-"):
                self.cannot_enforce(f"keyword {keyword!r:.80} {place}")

    def checked(self) -> "Schema":
        """Refuses what is too large, and narrows bounds that are too wide."""
        if not isinstance(self.body, Mapping) or not isinstance(self._options, Mapping):
            raise InputError("a JSON schema must be an object")
        level: list[Any] = [self.body]
        for _ in range(MAX_SCHEMA_DEPTH):
            inner = (each.values() if isinstance(each, Mapping) else each for each in level)
            level = [each for some in inner for each in some if isinstance(each, Mapping | list)]
        if level:
            raise InputError(f"a JSON schema may be nested {MAX_SCHEMA_DEPTH} deep")
        is_strict = self.is_strict and not self._options.get("lenient")
        return Schema(_edited(self.body, _within_limits), is_strict)

    def constraints(self) -> set[str]:
        """Each keyword that may be beyond llguidance, as the JSON of a schema of its own."""
        found: set[str] = set()

        def note(schema: Json) -> Json:
            found.update(filter(None, (self._constraint(*each) for each in schema.items())))
            return schema

        _edited(self.body, note)
        return found

    def without(self, constraints: Collection[str]) -> "Schema":
        def drop(schema: Json) -> Json:
            for keyword, value in list(schema.items()):
                if self._constraint(keyword, value) in constraints:
                    self.cannot_enforce(f"keyword {keyword!r:.80}, set to {value!r:.80},")
                    del schema[keyword]
            return schema

        return replace(self, body=_edited(self.body, drop))

    def for_llguidance(self) -> Json:
        body, options = dict(self.body), self._options
        if self.document is not None and '"$ref"' in json.dumps(body):
            body = _edited({**body, "$defs": {"document": self.document}}, _point_into_document)
        if not any(name.startswith("whitespace") for name in options):
            options = {**_SPACING, **options}
        lenience = dict.fromkeys(["lenient", "coerce_one_of"], not self.is_strict)
        return {**body, "x-guidance": {**lenience, **options}}

    @property
    def _options(self) -> Any:
        return self.body.get("x-guidance", {})

    def _inner(self, body: object) -> "Schema":
        return Schema(_mapping(body), self.is_strict, self.document or self.body)

    def _follow(self, reference: object) -> object:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target: Any = self.document or self.body
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = {str(at): each for at, each in enumerate(target)}
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, Mapping) else None
        return target

    def _constraint(self, keyword: str, value: Any) -> str | None:
        """A reference counts as one only if it leads nowhere."""
        if keyword == "patternProperties":
            value = dict.fromkeys(_mapping(value), True)
        elif keyword in (*_HOLDS_NAMED, *_HOLDS_SCHEMAS, *_ANNOTATIONS, "x-guidance") or (
            keyword == "$ref" and self._follow(value) is not None
        ):
            return None
        return json.dumps({keyword: value})

    def _branches(self) -> Iterator["Schema"]:
        """The alternatives of its unions, with the keywords that they share."""
        pending = [self]
        for _ in range(_MOST_STEPS):
            if not pending:
                return
            schema = pending.pop().resolved()
            if union := schema.union():
                pending += reversed(union)
            else:
                yield schema

    def _own_types(self) -> set[str]:
        if (values := self.values) is not None:
            return {_TYPE_OF.get(type(value), "number") for value in values}
        named = self.body.get("type")
        types = {each for each in TYPES if each in (named if isinstance(named, list) else [named])}
        implied = {"properties": "object", "items": "array"}
        return types or {kind for keyword, kind in implied.items() if keyword in self.body}


def _mapping(value: object) -> Json:
    return dict(value) if isinstance(value, Mapping) else {}


def _edited(schema: Any, edit: Callable[[Json], Json]) -> Any:
    """A copy, with `edit` applied to it and to every schema inside."""
    if isinstance(schema, list):
        return [_edited(each, edit) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    edited = edit(dict(schema))
    for keyword, value in edited.items():
        if keyword in _HOLDS_NAMED and isinstance(value, Mapping):
            edited[keyword] = {name: _edited(each, edit) for name, each in value.items()}
        elif keyword in _HOLDS_SCHEMAS:
            edited[keyword] = _edited(value, edit)
    return edited


def _within_limits(schema: Json) -> Json:
    optional = _mapping(schema.get("properties")).keys() - Schema(schema).required
    if len(optional) > MAX_OPTIONAL_PROPERTIES:
        raise InputError(
            f"an object in a schema may have {MAX_OPTIONAL_PROPERTIES:,} optional properties, "
            f"and one has {len(optional):,}"
        )
    for limits, narrower in [(_LOWEST, max), (_HIGHEST, min)]:
        for keyword, limit in limits.items():
            if isinstance(bound := schema.get(keyword), int | float):
                schema[keyword] = narrower(bound, limit)
    return schema


def _point_into_document(schema: Json) -> Json:
    schema.pop("$id", None)
    if str(reference := schema.get("$ref")).startswith("#"):
        schema["$ref"] = f"#/$defs/document{str(reference)[1:]}"
    return schema
