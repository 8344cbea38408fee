"""What the chat, Responses and Messages APIs share: each is translated to a Conversation."""

import contextlib
from abc import abstractmethod
from typing import Any, ClassVar, Literal

from pydantic import Field

from fastdeploy_mtp.chat.conversation import Conversation, Turn
from fastdeploy_mtp.chat.effort import Effort, ReasoningRequest
from fastdeploy_mtp.chat.ignored_fields import IgnoredFields
from fastdeploy_mtp.chat.tools import ToolUse
from fastdeploy_mtp.client.prompts import Prompt, PromptBuilder
from fastdeploy_mtp.entrypoints.server.body import Body, List, Unsupported
from fastdeploy_mtp.entrypoints.server.generation_request import GenerationRequest
from fastdeploy_mtp.errors import InputError, UnsupportedFieldError

Verbosity = Literal["low", "medium", "high"]
_REASONING_FIELDS = ("reasoning_effort", "reasoning", "thinking", "enable_thinking")


class Reasoning(Body):
    """OpenAI's, with the fields that OpenRouter adds."""

    HINTS = {
        **dict.fromkeys(["summary", "generate_summary", "context"], ("auto", "none")),
        "mode": ["standard"],
    }

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(default=None, ge=0)
    exclude: bool = False


class Thinking(Body):
    """Anthropic's, which clients also send to the chat API."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None


class ConversationRequest(GenerationRequest):
    UNSUPPORTED = {"chat_template": Unsupported(advice="start the server with --chat-template")}
    TURNS_FIELD: ClassVar[str] = "messages"

    chat_template_kwargs: dict[str, Any] = {}
    documents: List[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    verbosity: Verbosity | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking = Thinking()
    enable_thinking: bool | None = None
    include_reasoning: bool = True

    @property
    def shows_thoughts(self) -> bool:
        is_hidden = self.reasoning.exclude or self.thinking.display == "omitted"
        return self.include_reasoning and not is_hidden

    @property
    def may_have_grammar(self) -> bool:
        return "tools" in self.model_fields_set or super().may_have_grammar

    def has_images(self) -> bool:
        with contextlib.suppress(InputError):  # It is raised again when the prompt is built.
            return any(turn.images for turn in self._turns(IgnoredFields()))
        return False

    @abstractmethod
    def _turns(self, ignored: IgnoredFields) -> list[Turn]: ...

    @abstractmethod
    def _tool_use(self, ignored: IgnoredFields) -> ToolUse | None: ...

    def _prompts(self, builder: PromptBuilder, ignored: IgnoredFields) -> list[Prompt]:
        prompt = self._encode(builder, self._conversation(builder, ignored))
        for kind in prompt.left_out:
            ignored.add(f"{self.TURNS_FIELD}.{kind}")
        if prompt.ignores_reasoning:
            given = (each for each in _REASONING_FIELDS if each in self.model_fields_set)
            ignored.add(next(given, "output_config.effort"))
        return [prompt]

    def _encode(self, builder: PromptBuilder, conversation: Conversation) -> Prompt:
        return builder.chat(conversation, self.cache_salt)

    def _conversation(self, builder: PromptBuilder, ignored: IgnoredFields) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise InputError("continue_final_message and add_generation_prompt cannot both be true")
        variables: dict[str, Any] = {}
        if verbosity := self._verbosity():
            if builder.template.reads("verbosity"):
                variables["verbosity"] = verbosity
            else:
                ignored.add("verbosity")
        if self.documents:
            if not builder.template.reads("documents"):
                raise UnsupportedFieldError("documents", "this model's template does not show them")
            variables["documents"] = self.documents
        turns = self._turns(ignored)
        return Conversation(
            turns,
            self._tool_use(ignored),
            self._reasoning(),
            variables | self.chat_template_kwargs,
            self.add_generation_prompt is not False,
            self._continues(turns),
        )

    def _continues(self, turns: list[Turn]) -> bool:
        return self.continue_final_message

    def _verbosity(self) -> Verbosity | None:
        return self.verbosity

    def _reasoning(self) -> ReasoningRequest:
        thinking, reasoning = self.thinking, self.reasoning
        by_type = thinking.type and thinking.type != "disabled"
        return ReasoningRequest(
            _first(self.enable_thinking, by_type, reasoning.enabled),
            self.reasoning_effort or reasoning.effort,
            _first(thinking.budget_tokens, reasoning.max_tokens),
        )


class SingleAnswerRequest(ConversationRequest):
    """For the APIs whose replies have no place for several choices, or for logprobs."""

    UNSUPPORTED = dict.fromkeys(
        ["logprobs", "top_logprobs"], Unsupported(0, advice="use /v1/chat/completions")
    )

    n: int = Field(1, ge=1, le=1)


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
