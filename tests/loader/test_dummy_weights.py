"""Models that run on random weights, from their config alone."""

import numpy as np
import pytest

from fastdeploy_mtp import LLM, InputError
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp_backends.cpu import CpuBackend
from tests import tiny
from tests.support import InProcess, edit_json, run


def without_weights(folder):
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    return folder


@pytest.mark.parametrize(
    "family,options",
    [
        ("mimo", {"quantization": "wint4"}),
        ("deepseek_v3", {"backend": "portable"}),
        ("qwen3_5", {"quantization": "wint8"}),
        ("gemma4", {}),
        ("gpt_oss-mxfp4", {}),
        ("phi3", {}),
    ],
)
def test_a_family_runs_with_its_own_head(tmp_path, family, options):
    model, has_head = tiny.copy_saved_model(tmp_path, family), family in ("mimo", "deepseek_v3")
    edit_json(model / "config.json", num_nextn_predict_layers=int(has_head))
    engine = InProcess(without_weights(model), load_format="dummy", **options)
    engine.finish(Request(0, [1, 2, 3], Sampling(8, temperature=1.0, num_logprobs=1)))
    logprobs = [entry.logprob for entry in engine.logprobs(0)]
    assert len(set(logprobs)) == 8 and np.all(np.array(logprobs) > -50)
    assert ("mtp" in engine.runner.drafter.names) == has_head
    assert "random" in engine.ready.summary


def test_weights_that_do_not_fit_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuBackend, "available_memory", lambda self: 10**5 - self.weight_bytes)
    with pytest.raises(InputError, match=r"dummy weights of .* do not fit"):
        InProcess(without_weights(tiny.write_model(tmp_path)), load_format="dummy")


@pytest.mark.slow
def test_through_the_processes_in_stages(tmp_path):
    model = without_weights(tiny.write_model(tmp_path))
    with LLM(model, load_format="dummy", pipeline_parallel_size=2) as llm:
        assert len(run(llm, "Hi", max_tokens=5, ignore_eos=True).outputs.token_ids) == 5
