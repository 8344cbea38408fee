"""The ways in which a request can name the form of its answer."""

from typing import Any, Literal

from pydantic import Field

from fastdeploy_mtp.entrypoints.server.body import Body, List, Unsupported
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.sampling_params import GuidedDecodingParams


class JsonSchemaFormat(Body):
    LABELS = ("name", "description")

    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False


class OutputFormat(JsonSchemaFormat):
    """The Responses and Messages APIs give the schema here. The chat API nests it."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    nested: JsonSchemaFormat | None = Field(None, alias="json_schema")

    def guided(self) -> GuidedDecodingParams | None:
        described = self.nested or self
        if self.type != "text" and described.json_schema is not None:
            is_strict = described.strict or self.strict
            return GuidedDecodingParams(json=described.json_schema, strict=is_strict)
        if self.type == "json_schema" or described.json_schema is not None:
            raise InputError(
                "an output format has a schema if, and only if, its type is json_schema"
            )
        return GuidedDecodingParams(json_object=True) if self.type == "json_object" else None


class StructuredOutputs(Body):
    """vLLM's."""

    HINTS = {"disable_any_whitespace": [True, False], "disable_fallback": [True, False]}
    UNSUPPORTED = {
        "disable_additional_properties": Unsupported(False, advice="say so in the schema"),
        "structural_tag": Unsupported(advice="use strict tools, or a grammar"),
        "whitespace_pattern": Unsupported(advice='set it in the schema\'s "x-guidance"'),
    }

    json_schema: str | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None

    def guided(self) -> GuidedDecodingParams:
        return GuidedDecodingParams(
            json=self.json_schema,
            json_object=self.json_object,
            regex=self.regex,
            choice=self.choice,
            grammar=self.grammar,
        )
