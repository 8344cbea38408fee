"""`fastdeploy-mtp chat` and `complete`: streams answers to the terminal."""

import contextlib
import select
import sys
from collections.abc import Iterable, Iterator, Sequence

from PIL.Image import Image

from fastdeploy_mtp.chat.messages import Message
from fastdeploy_mtp.client.outputs import RequestOutput
from fastdeploy_mtp.config import PROPOSERS
from fastdeploy_mtp.entrypoints.llm import LLM, Chats
from fastdeploy_mtp.errors import InputError
from fastdeploy_mtp.formats.text_files import decode_text
from fastdeploy_mtp.media.decoding import decode
from fastdeploy_mtp.media.sources import read_own
from fastdeploy_mtp.sampling_params import SamplingParams

_GREEN, _CYAN = "\x1b[32m", "\x1b[36m"
_COLOURS = dict.fromkeys(PROPOSERS["auto"], _GREEN) | {"suffix": _CYAN}
_PLAIN = "\x1b[0m"


def open_image(location: str) -> Image:
    try:
        return decode(read_own(location))
    except InputError as error:
        raise InputError(f"the image {location:.200} cannot be used: {error}") from None


def chat(
    llm: LLM,
    params: SamplingParams,
    prompt: str | None,
    system_prompt: str | None,
    show_drafts: bool,
    images: Sequence[Image] = (),
) -> None:
    """The images go with the first question."""
    parts = [{"type": "image", "image": each} for each in images]
    history: list[Message] = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if parts:  # The request is only checked. Images that are refused would spoil every question.
        llm.stream([*history, {"role": "user", "content": parts}], params).close()
    for text in _prompts(prompt):
        question = {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
        answer = _answer(llm, [*history, question], params, prompt is None, show_drafts)
        if answer is not None:
            history += [question, {"role": "assistant", "content": answer}]
            parts = []


def complete(llm: LLM, params: SamplingParams, prompt: str | None, show_drafts: bool) -> None:
    for text in _prompts(prompt):
        _answer(llm, text, params, prompt is None, show_drafts)


def _prompts(given: str | None) -> Iterator[str]:
    """Piped input followed by the given prompt, or else each line that is typed."""
    if given is not None or not sys.stdin.isatty():
        # Beside a prompt, an idle pipe is one that was merely inherited.
        is_piped = not sys.stdin.isatty() and (
            given is None or select.select([sys.stdin], [], [], 0)[0]
        )
        piped = decode_text(sys.stdin.buffer.read(), "the input") if is_piped else ""
        if not (text := "\n\n".join(filter(None, [piped.removesuffix("\n"), given]))):
            raise InputError("the prompt is empty")
        yield text
    else:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing)
        print("Ctrl-C stops an answer; Ctrl-D leaves.", file=sys.stderr)
        with contextlib.suppress(EOFError):
            while True:
                if line := input("> "):
                    yield line
        print()


def _answer(
    llm: LLM, prompt: str | Chats, params: SamplingParams, may_go_on: bool, show_drafts: bool
) -> str | None:
    text, drafter, interactive = "", "mtp", may_go_on and sys.stdin.isatty()
    try:
        with contextlib.closing(llm.stream(prompt, params)) as pieces:
            for piece in pieces:
                text += piece.outputs.text
                models = (source for _, source in piece.sources if _COLOURS.get(source) == _GREEN)
                drafter = next(models, drafter)
                shown = _coloured(piece.sources) if show_drafts else piece.outputs.text
                print(shown, end="\n" * piece.finished, flush=True)
        legend = f"{_GREEN} {drafter}{_PLAIN}{_CYAN} suffix{_PLAIN}"
        print(_summary(piece) + legend * show_drafts, file=sys.stderr)
    except KeyboardInterrupt:
        if not interactive:
            raise
        print()
    except InputError as error:
        if not interactive:
            raise
        print(f"error: {error}", file=sys.stderr)
        return None
    return text


def _coloured(sources: Iterable[tuple[str, str]]) -> str:
    return "".join(
        f"{_COLOURS[source]}{text}{_PLAIN}" if text and source in _COLOURS else text
        for text, source in sources
    )


def _summary(last: RequestOutput) -> str:
    metrics = last.metrics
    cut_off = " (the limit)" if last.outputs.finish_reason == "length" else ""
    return (
        f"[{metrics.num_output_tokens} tokens{cut_off}, "
        f"{metrics.decode_tokens_per_second:.1f} tokens/s, "
        f"{metrics.tokens_per_step:.2f} tokens per step, {metrics.num_accepted_tokens} of "
        f"{metrics.num_draft_tokens} drafts accepted]"
    )
