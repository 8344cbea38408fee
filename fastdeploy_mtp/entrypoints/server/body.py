"""The base of every request body, which decides what becomes of the fields it does not declare."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.errors import UnsupportedFieldError

_Item = TypeVar("_Item")
# Otherwise a long list of the wrong type would cost an error for each item.
List = Annotated[list[_Item], Field(fail_fast=True)]


class Unsupported:
    """A known field whose effect cannot be given. It is refused, unless its value asks for none."""

    def __init__(self, *harmless: Any, advice: str = "") -> None:
        self.harmless, self.advice = harmless, advice


class Body(BaseModel):
    """A subclass's tables add to those of its bases."""

    model_config = ConfigDict(extra="allow", strict=True)

    ALIASES: ClassVar[Mapping[str, str]] = {}  # other servers' names for declared fields
    LABELS: ClassVar[Collection[str]] = ()  # These ask for nothing.
    # Wishes that an answer can do without, each with the values at which it is met anyway
    HINTS: ClassVar[Mapping[str, Collection[Any]]] = {}
    UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = {}

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        for base in (each for each in cls.__bases__ if issubclass(each, Body)):
            cls.ALIASES = {**base.ALIASES, **cls.ALIASES}
            cls.LABELS = {*base.LABELS, *cls.LABELS}
            cls.HINTS = {**base.HINTS, **cls.HINTS}
            cls.UNSUPPORTED = {**base.UNSUPPORTED, **cls.UNSUPPORTED}

    @model_validator(mode="before")
    @classmethod
    def _use_our_names(cls, body: Any) -> Any:
        """A null counts as absent."""
        if not isinstance(body, dict):
            return body
        body = {name: value for name, value in body.items() if value is not None}
        for alias, name in cls.ALIASES.items():
            if alias in body and body.setdefault(name, body[alias]) == body[alias]:
                del body[alias]
        return body

    def check_fields(self, ignored: IgnoredFields, place: str = "") -> None:
        """Refuses or notes each field that is not declared, here and in the bodies inside."""
        for name, value in (self.model_extra or {}).items():
            if name in self.LABELS or value in self.HINTS.get(name, ()):
                continue
            if unsupported := self.UNSUPPORTED.get(name):
                if value not in unsupported.harmless:
                    raise UnsupportedFieldError(place + name, unsupported.advice)
            elif name in self.HINTS or name in self.ALIASES:
                ignored.add(place + name)
            else:
                ignored.add_unknown(place, name, self._names_to_suggest())
        for name in type(self).model_fields:
            value = getattr(self, name)
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, Body):
                    inner.check_fields(ignored, f"{place}{name}.")

    def _names_to_suggest(self) -> list[str]:
        fields = type(self).model_fields.items()
        return [*(field.alias or name for name, field in fields), *self.ALIASES]


class HistoryBody(Body):
    """Part of a conversation. The client sends it with every turn, so a refusal would end that."""

    # Of any other type, only the type is kept: its fields may have shapes of their own.
    READ_TYPES: ClassVar[Collection[str] | None] = None

    @model_validator(mode="before")
    @classmethod
    def _keep_what_is_read(cls, body: Any) -> Any:
        kind = body.get("type") if isinstance(body, dict) else None
        return {"type": kind} if kind and cls.READ_TYPES and kind not in cls.READ_TYPES else body

    def _names_to_suggest(self) -> list[str]:
        return []
