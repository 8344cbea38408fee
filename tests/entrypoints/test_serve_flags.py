"""FastDeploy's and vLLM's command lines, and YAML files."""

import shlex

import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.config import FP8
from fastdeploy_mtp.entrypoints.cli import build_parser
from fastdeploy_mtp.entrypoints.server.command import read_serve_flags
from tests.serving import serving

# The flags are those of FastDeploy's documentation.
PORTS = "--model M --port 8180 --metrics-port 8181 --engine-worker-queue-port 8182"
HYBRID = (
    '{"method": "mtp", "num_model_steps": 2, "mtp_strategy": "with_ngram", '
    '"num_speculative_tokens": 5, "model": "M/mtp"}'
)


def read(line):
    return read_serve_flags(build_parser().parse_args(["serve", *shlex.split(line)]))


def test_fastdeploys_quick_start(caplog):
    config, options = read(f"{PORTS} --max-model-len 32768 --max-num-seqs 16 --enable-logprob")
    assert (config.model, config.max_model_len, config.max_num_seqs) == ("M", 32768, 16)
    assert (options.host, options.port, options.metrics_port) == ("127.0.0.1", 8180, 8181)
    assert [message.split()[0] for message in caplog.messages] == [
        "--engine-worker-queue-port",
        "--enable-logprob",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "--model M --max-model-len 32768 --port 9904",
        f"--model M -tp 8 --speculative-config '{HYBRID}'",
        """--model M --speculative-config '{"method":"naive","num_speculative_tokens":1}'""",
        '--model M --max-num-seqs 64 --quantization "wint8" --gpu-memory-utilization 0.9',
        f"{PORTS} --cache-queue-port 8183 --no-enable-prefix-caching --max-num-batched-tokens 8192"
        """ --graph-optimization-config '{"use_cudagraph":false}' --load-choices default_v1""",
        "M --max_model_len=4096 --enable-auto-tool-choice --tool-call-parser hermes "
        "--reasoning-parser qwen3 --dtype auto --trust-remote-code --api-key a",
    ],
)
def test_published_command_lines_are_taken(line):
    assert read(line)[0].model == "M"


@pytest.mark.parametrize(
    "line,named",
    [
        ("--model M --port 8188 --data-parallel-size 8", "--data-parallel-size 8"),
        (f"{PORTS} --workers 2 --splitwise-role prefill", "--splitwise-role prefill"),
        (f"{PORTS} --enable-early-stop", "--enable-early-stop"),
        (f"{PORTS} --enable-mm", "--enable-mm"),
        ("""M --limit-mm-per-prompt '{"image": 100, "video": 100}'""", "video is not supported"),
        ("""M --limit-mm-per-prompt '{"images": 1}'""", "Did you mean 'image'"),
        ("M --limit-mm-per-prompt.image -1", "limit_mm_per_prompt"),
        ("M --limit-mm-per-prompt 4 --limit-mm-per-prompt.image 1", "not a JSON object"),
        ("M --allowed-media-domains https://example.com", "such as example.com"),
        ("M --allowed-media-domains example.com:80", "such as example.com"),
        (f"{PORTS} --logits-processors ThinkingBudgetLogitsProcessor", "--logits-processors"),
        (f"{PORTS} --reasoning-parser ernie-45-vl", "ernie-45-vl"),
        (f"{PORTS} --max-num-seq 1", "Did you mean '--max-num-seqs'"),
        ("M --dtype float32", "--dtype float32"),
        ("M --kv-cache-dtype fp8_e5m2", "--kv-cache-dtype fp8_e5m2"),
        ("M --kv-cache-dtype fp8 --kv-cache-quant-type int8", "disagree"),
        ("M --max-model-len 4kb", "such as 4096"),
        ("M --root-path llm", "such as /llm"),
        ("M --log-level loud", "log_level"),
        ("--model M --api-key ''", "API key"),
        ("--model M --step-timeout nan", "step_timeout"),
        ("M --allowed-origins example.com", "such as https://example.com"),
        ("M --default-chat-template-kwargs '{a'", "default_chat_template_kwargs"),
        ("--port 1", "--model is required"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, named):
    with pytest.raises(InputError, match=named):
        read(line)


def test_vllms_flags_are_honoured(caplog):
    config, options = read(
        "M --seed 0 --dtype half --kv-cache-dtype fp8 --revision v2 --download-dir /d "
        "--max-model-len 4k --max-num-batched-tokens 1K --served-model-name a b --root-path /a "
        "--enable-log-requests "
        """--speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'"""
    )
    assert (config.seed, config.revision, config.download_dir) == (0, "v2", "/d")
    assert (config.max_model_len, config.max_num_batched_tokens) == (4000, 1024)
    assert (config.kv_cache_quant_type, config.speculative_config.max_ngram_size) == (FP8, 4)
    assert (options.root_path, options.served_model_name) == ("/a", ("a", "b"))
    assert options.enable_log_requests and "bf16" in caplog.text
    config, options = read("--disable-log-requests --served-model-name a M")
    assert (config.model, options.served_model_name) == ("M", ("a",))
    assert not options.enable_log_requests


def test_vllms_flags_for_images(tmp_path):
    config, _ = read(
        "M --allowed-media-domains a.example ::1 --limit-mm-per-prompt.video 0 "
        """--limit_mm_per_prompt.image=4 --mm-processor-kwargs '{"max_pixels": 9}'"""
    )
    assert (config.allowed_media_domains, config.max_images) == (("a.example", "::1"), 4)
    (path := tmp_path / "serve.yaml").write_text(
        "allowed_media_domains: [a.example, '::1']\nlimit_mm_per_prompt: {image: 4, video: 0}\n"
        "mm_processor_kwargs: {max_pixels: 9}"
    )
    assert read(f"M --config {path}")[0] == config


def test_other_servers_key_variables_are_honoured(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a")
    assert read("M -tp 1")[1].api_key == ("a",)
    monkeypatch.setenv("FD_API_KEY", "")
    with pytest.raises(InputError, match="FD_API_KEY is empty"):
        read("M")


YAML = """
# Comments and blank lines

model: M
max_model_len: 256
max-num-seqs: 4
enable_prefix_caching: False
enable_chunked_prefill: True
tensor_parallel_size: 1
api_key: [0123, b]
speculative_config:
  method: ngram
  num_speculative_tokens: 2
"""


@pytest.mark.parametrize(
    "encoding,newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_yaml_gives_what_flags_give_and_flags_win(tmp_path, encoding, newline):
    (path := tmp_path / "serve.yaml").write_text(YAML, encoding, newline=newline)
    assert read(f"--max-num-seqs 9 --config {path}") == read(
        "M --max-model-len 256 --max-num-seqs 9 --no-enable-prefix-caching --api-key 0123 "
        """--api-key b --speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'"""
    )


@pytest.mark.parametrize(
    "line,named",
    [
        ("max_num_seqs: many", "many"),
        ("enable_mm: true", "enable-mm"),
        ("model: N", "twice"),
        ("api_key:", "empty"),
        ("a: b: c", "mapping values"),
        ("host: !!python/name:os.getcwd ''", "constructor"),
    ],
)
def test_a_broken_yaml_file_is_named_with_the_line(tmp_path, line, named):
    (path := tmp_path / "serve.yaml").write_text(f"model: M\n\n{line}\n")
    with pytest.raises(InputError, match=f"serve.yaml, line 3: .*{named}"):
        read(f"--config {path}")


def test_a_server_starts_from_a_yaml_file(tiny_model, tmp_path):
    (path := tmp_path / "serve.yaml").write_text(YAML)
    with serving("--config", path, model=tiny_model, api_key="0123") as (client, _, process):
        assert client.models.retrieve("m").max_model_len == 256
        assert "--enable-chunked-prefill has no meaning here" in process.start_log
