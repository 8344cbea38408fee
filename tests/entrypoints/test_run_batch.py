"""`fastdeploy-mtp run-batch`."""

import json
import signal
import subprocess

import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.entrypoints.batch.files import earlier_results, read_lines
from tests.support import COMMAND, command, wait_until


def request(name, url="/v1/completions", **body):
    body = {"prompt": "abc", "max_tokens": 4, "seed": 1, "ignore_eos": True} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}).encode()


def test_bad_lines_fail_alone_and_an_interrupted_job_goes_on(tiny_model, tmp_path):
    chat = {"prompt": None, "messages": [{"role": "user", "content": "Hi"}]}
    lines = [request("chat", "/v1/chat/completions", **chat), b"", b'{"custom_id": "cut', b"\xe9"]
    lines += [request("chat"), request("a", temperature=-1), request("b", "/v1/embeddings")]
    lines += [request("c", stream=True), *(request(f"long-{i}", max_tokens=400) for i in range(12))]
    (source := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    output = tmp_path / "new" / "out.jsonl"
    output.parent.mkdir()
    flags = ["run-batch", "-i", source, "-o", output, "--model", tiny_model, "--max-num-seqs", "1"]
    with subprocess.Popen([*COMMAND, *flags], stderr=subprocess.PIPE, text=True) as job:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"long-") > 1, 60)
        job.send_signal(signal.SIGINT)
        assert "Traceback" not in job.communicate()[1] and job.returncode == 130
    kept = list(earlier_results(output).values())
    assert 2 <= len(kept) < 13
    output.write_bytes(output.read_bytes() + b'{"id": "batch_req_12')

    done = command(*flags[:-2])
    assert done.returncode == 0 and "13 answered and 6 failed" in done.stderr
    assert set(kept) <= set(output.read_bytes().splitlines(keepends=True))
    results = [json.loads(line) for line in output.read_bytes().splitlines()]
    names = ["chat", None, None, "chat", "a", "b", "c", *(f"long-{i}" for i in range(12))]
    assert [each["custom_id"] for each in results] == names
    assert results[0]["response"]["body"]["object"] == "chat.completion"
    causes = ["not JSON", "UTF-8", "line 1 has the same", "temperature", "url", "cannot stream"]
    for number, (result, cause) in enumerate(zip(results[1:], causes, strict=False), 3):
        assert result["error"]["message"].startswith(f"line {number}: ")
        assert cause in result["error"]["message"] and result["response"]["status_code"] == 400
    assert len({each["response"]["body"]["choices"][0]["text"] for each in results[7:]}) == 1

    before = output.read_bytes()
    source.write_bytes(request("other", model="gpt-4o"))
    assert "as --served-model-name" in command(*flags).stderr
    source.write_bytes(b"oops")
    assert (
        command(*flags).returncode == 2
        and output.with_suffix(".jsonl.1.bak").read_bytes() == before
    )


@pytest.mark.parametrize("encoding,newline", [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_as_editors_save_it(tmp_path, encoding, newline):
    text = request("a", prompt="x").decode().replace('"x"', '"é\u2028"') + "\n"
    (clean := tmp_path / "clean").write_text(text, "utf-8")
    (saved := tmp_path / "saved").write_text(text, encoding, newline=newline)
    assert read_lines(saved, "") == read_lines(clean, "") != read_lines(clean, "another model")
    with pytest.raises(InputError, match="line 1 is not a batch's result"):
        earlier_results(clean)
