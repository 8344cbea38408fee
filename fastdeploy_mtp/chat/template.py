"""Turns a conversation into a prompt with the model's own chat template."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastdeploy_mtp.chat.answer_format import AnswerFormat, Calling
from fastdeploy_mtp.chat.control_tokens import ControlTokens
from fastdeploy_mtp.chat.conversation import Conversation, Text, Thought, Turn
from fastdeploy_mtp.chat.effort import ReasoningControls, ReasoningRequest
from fastdeploy_mtp.chat.formats import (
    choose_reasoning_format,
    choose_tool_format,
    smollm2,
)
from fastdeploy_mtp.chat.jinja import JinjaTemplate, find_sources
from fastdeploy_mtp.chat.messages import Message, read_messages, refuse_images
from fastdeploy_mtp.chat.syntax.channels import Channels
from fastdeploy_mtp.chat.syntax.reasoning_format import ReasoningFormat, Thinking
from fastdeploy_mtp.chat.syntax.tool_format import ToolFormat
from fastdeploy_mtp.chat.template_images import ImageMarks
from fastdeploy_mtp.chat.template_messages import template_messages
from fastdeploy_mtp.chat.template_traits import Traits, find_traits, in_parts
from fastdeploy_mtp.config import TOOL_CALL_PARSERS, EngineConfig
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.tokenizer.settings import named_tokens, read_tokenizer_settings
from fastdeploy_mtp.media.processor import ProcessedImage
from fastdeploy_mtp.models.vision.spec import VisionSpec
from fastdeploy_mtp.text.tokenizer import Tokenizer

# A JavaScript client leaves one when it shortens a tool's output in the middle of an emoji.
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class EncodedChat:
    text: str  # with one placeholder for each image
    token_ids: list[int]
    answer: AnswerFormat
    thinking_budget: int | None
    ignores_reasoning: bool  # Neither template nor model can give the thought that was asked for.
    images: list[ProcessedImage]  # in the order of their tokens


@dataclass(frozen=True)
class _Template:
    jinja: JinjaTemplate
    traits: Traits
    tool_format: ToolFormat | None
    channels: Channels | None
    controls: ControlTokens


class ChatTemplate:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        config: EngineConfig | None = None,
        template_folder: Path | None = None,
        vision: VisionSpec | None = None,
    ) -> None:
        """`template_folder` has the template, if the tokenizer's `folder` does not."""
        self._folder, self._tokenizer = template_folder or folder, tokenizer
        self._config = config = config or EngineConfig(str(folder))
        image_ids = (vision.template_token_id, vision.image_token_id) if vision else ()
        self._image_tokens = [tokenizer.token_name(each) or "" for each in image_ids]
        self._placeholder = self._image_tokens[0] if vision else ""
        settings = read_tokenizer_settings(self._folder)
        self._sources = find_sources(self._folder, settings, config.chat_template)
        self._templates: dict[str, _Template] = {}
        self._named_tokens = named_tokens(read_tokenizer_settings(folder))
        self._default_kwargs = self._checked_kwargs(config.default_chat_template_kwargs or {})
        self.source = self._sources.get("default")
        self.eos_token_id = tokenizer.special_ids.get(self._named_tokens.get("eos_token", ""))
        parser = config.reasoning_parser
        self.reasoning = choose_reasoning_format(parser, self.source or "", tokenizer)
        """How the model marks its thoughts, whether or not they are split off."""
        self._channels = self.reasoning.channels if self.reasoning else None
        # Once its header is gone, nothing in the text would tell a thought from the answer.
        is_split = parser != "none" and (parser is not None or self._channels)
        self._parsed_reasoning = self.reasoning if is_split else None
        if config.chat_template is not None:
            self._template("default")  # A broken one stops the start.

    @property
    def thought_token_ids(self) -> tuple[int, int] | None:
        """A thought can be limited only if it opens and closes with single tokens."""
        tags = (self.reasoning.opening, self.reasoning.closing) if self.reasoning else ("", "")
        opening, closing = map(self._tokenizer.added_id, tags)
        return None if opening is None or closing is None else (opening, closing)

    def reads(self, variable: str) -> bool:
        return variable in self._template("default").jinja.variables

    def encode_messages(self, messages: Sequence[Message]) -> EncodedChat:
        return self.encode(Conversation(read_messages(messages)))

    def encode(
        self, conversation: Conversation, check: Callable[[str], None] = lambda text: None
    ) -> EncodedChat:
        """`check` may refuse the prompt before it is tokenized. Images must have been read."""
        refuse_images(conversation.turns)
        use, request = conversation.tools, conversation.reasoning
        template = self._template("tool_use" if use and "tool_use" in self._sources else "default")
        if use and not template.tool_format:
            raise InputError(
                "this model's chat template writes tool calls in a form that is not supported. "
                f"--tool-call-parser picks one of {', '.join(TOOL_CALL_PARSERS)}; smollm2 "
                "describes the tools in the system message, and works with any template"
            )
        images = ImageMarks(template.traits, self._placeholder)
        try:
            escaped = self._render(template, conversation, images)
        except RecursionError:
            raise InputError("the messages or tools are nested too deeply") from None
        except InputError as error:
            raise InputError(template.controls.restore(str(error))) from None
        check(text := template.controls.restore(escaped))
        answer = AnswerFormat(
            Calling(template.tool_format, use) if use and template.tool_format else None,
            reasoning := self._parsed_reasoning,
            _thinking(reasoning, conversation, escaped) if reasoning else "possible",
            conversation.continue_final_message,
            template.channels,
        )
        steering = template.traits.reasoning
        budget = request.budget(steering) if self.thought_token_ids else None
        is_ignored = not self._can_honour(request, steering)
        token_ids = template.controls.encode(images.expand(escaped))
        return EncodedChat(text, token_ids, answer, budget, is_ignored, images.shown)

    def _can_honour(self, request: ReasoningRequest, steering: ReasoningControls) -> bool:
        if self.thought_token_ids or request.wants_thought is None:
            return True
        if request.budget(steering):  # Only single tokens let a thought be cut short.
            return False
        thinks_unasked = self.reasoning is not None
        levels = steering.efforts if request.wants_thought else {"none"} & set(steering.efforts)
        return bool(steering.switch or levels) or request.wants_thought == thinks_unasked

    def _render(self, template: _Template, conversation: Conversation, images: ImageMarks) -> str:
        """Messages come out escaped."""
        turns, end = list(map(images.mark, conversation.turns)), secrets.token_hex(16)
        if is_continued := conversation.continue_final_message:
            # Whatever the template puts after this mark would close the turn.
            turns[-1] = _with_text(turns[-1], turns[-1].text + end)
        offered = conversation.tools.offered if conversation.tools else ()
        messages, tools = template_messages(
            turns,
            [function.definition for function in offered],
            template.traits,
            template.tool_format or smollm2.SMOLLM2,
            template.controls,
        )
        messages = list(map(images.as_parts, messages))
        if template.traits.needs_parts:
            messages = list(map(in_parts, messages))
        text = template.jinja.render(
            {
                "add_generation_prompt": conversation.add_generation_prompt and not is_continued,
                **conversation.reasoning.template_kwargs(
                    template.traits.reasoning, self._default_kwargs
                ),
                **template.controls.escape(self._checked_kwargs(conversation.template_kwargs)),
                "messages": messages,
                "tools": tools,
            }
        )
        if is_continued and end not in text:
            raise InputError("the final message cannot be continued: the template leaves it out")
        return _LONE_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text.partition(end)[0])

    def _checked_kwargs(self, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(kwargs, Mapping):
            raise InputError("chat_template_kwargs must map names to values")
        for name in kwargs:
            if name in ("messages", "tools", *self._named_tokens):
                raise InputError(f"chat_template_kwargs cannot set {name}")
        return kwargs

    def _template(self, name: str) -> _Template:
        """Prepared on first use, so that a broken one does not keep plain prompts from running."""
        if name not in self._sources:
            raise InputError(
                f"{self._folder} has no chat template. Give one with --chat-template, or send "
                "plain prompts, as `complete` does"
            )
        if name not in self._templates:
            jinja = JinjaTemplate(source := self._sources[name], self._named_tokens)
            traits = find_traits(jinja, self._placeholder)
            form = choose_tool_format(self._config.tool_call_parser, source, traits)
            tags = (form.tags if form else set()) | (
                self.reasoning.tags if self.reasoning else set()
            )
            if channels := self._channels or (form.channels if form else None):
                tags -= channels.tags  # These mark turns too, so no message may hold them.
            controls = ControlTokens(
                self._tokenizer, source + traits.sample_call_turn, tags, self._image_tokens
            )
            self._templates[name] = _Template(jinja, traits, form, channels, controls)
        return self._templates[name]


def _with_text(turn: Turn, text: str) -> Turn:
    if turn.calls:
        raise InputError("the final message cannot be continued, as it has tool calls")
    return replace(turn, blocks=[Thought(turn.thought), Text(text)])


def _thinking(reasoning: ReasoningFormat, conversation: Conversation, prompt: str) -> Thinking:
    if not conversation.continue_final_message or not (text := conversation.turns[-1].text).strip():
        return reasoning.thinking_after(prompt)
    is_open = text.lstrip().startswith(reasoning.opening) and reasoning.closing not in text
    return "begun" if is_open else "ended"
