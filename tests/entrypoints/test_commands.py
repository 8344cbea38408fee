"""`chat`, `complete` and `train-mtp`, run as users run them."""

import os
import pty
import re
import subprocess
import sys

import pytest

from fastdeploy_mtp import SamplingParams
from tests import tiny
from tests.support import CYCLE, command, run


def test_complete_streams_text_and_reports_speed():
    flags = ["--model", tiny.SMOLLM2, "--temperature", "0", "--max-tokens", "12"]
    done = command("complete", *flags, "--no-enable-prefix-caching", input=CYCLE + "\n")
    assert done.stdout == " three four five six one two" * 2 + "\n"
    per_step = re.search(
        r"12 tokens \(the limit\), [\d.]+ tokens/s, ([\d.]+) tokens per", done.stderr
    )
    assert float(per_step[1]) > 1
    assert len(done.stderr.splitlines()) == 2


@pytest.mark.slow
def test_chat_remembers_earlier_turns(plain):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"My name is Zelda.\nWhat is my name?\n\x04")
    flags = ["--model", tiny.SMOLLM2, "--temperature", "0", "--max-tokens", "20"]
    done = command("chat", *flags, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert done.returncode == 0
    first, second = (answer[:-1] for answer in done.stdout.split("> ")[1:3])
    turns = [("user", "My name is Zelda."), ("assistant", first), ("user", "What is my name?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    params = SamplingParams(temperature=0, max_tokens=20)
    remembering, forgetting = plain.chat([messages, messages[-1:]], params, use_tqdm=False)
    assert second == remembering.outputs.text != forgetting.outputs.text


@pytest.mark.slow
def test_piped_input_comes_before_the_prompt_and_must_not_be_empty(plain):
    flags = ["--model", tiny.SMOLLM2, "--temperature", "0", "--max-tokens", "8"]
    done = command("complete", *flags, "The cat's name is", input="\ufeffThe cat is named Bob.\r\n")
    expected = run(plain, "The cat is named Bob.\n\nThe cat's name is", max_tokens=8)
    assert done.stdout == expected.outputs.text + "\n"
    assert "the prompt is empty" in command("chat", *flags, input="").stderr


def test_errors_are_one_line(tmp_path):
    done = command("chat", "--model", tmp_path / "absent", "Hi")
    assert (done.returncode, done.stderr) == (
        2,
        f"error: the folder {tmp_path}/absent does not exist\n",
    )


def test_importing_paddle_does_not_make_other_libraries_verbose():
    script = """
import logging
from fastdeploy_mtp.entrypoints.cli import main
main(["absent"])
import huggingface_hub.utils.logging, paddle
for name in ("httpx", "any_library", "huggingface_hub"):
    logging.getLogger(name).info("detail")
    logging.getLogger(name).warning(name)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.splitlines()[1:] == ["httpx", "any_library", "huggingface_hub"]
