"""Gemma 4's assistant, against the drafts that transformers recorded."""

import numpy as np
import pytest

from fastdeploy_mtp import InputError
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader import model_loader
from fastdeploy_mtp.quantization.settings import BF16
from tests import tiny
from tests.oracles import head_errors
from tests.support import InProcess, edit_json, fixed_drafts


@pytest.fixture
def model(tmp_path):
    return tiny.copy_saved_model(tmp_path, "gemma4")


def test_draft_logits(model, monkeypatch):
    drafts = {"speculative_config": fixed_drafts(1, model / "assistant"), "block_size": 16}
    assert np.median(head_errors(InProcess(model, **drafts), model)) < 0.03
    monkeypatch.setattr(model_loader, "HEAD_PRECISION", BF16)
    assert head_errors(InProcess(model, **drafts, backend="portable"), model).max() < 0.02


def test_chains_of_a_batch_are_transformers(model, monkeypatch):
    """A bias forces each request's first token. The drafter is then told to forget it."""
    monkeypatch.setattr(model_loader, "HEAD_PRECISION", BF16)
    expected, rows = np.load(model / "expected.npz"), range(3, 139, 9)
    token_ids, drafts = expected["token_ids"].tolist(), fixed_drafts(2, model / "assistant")
    engine = InProcess(model, speculative_config=drafts, backend="portable", block_size=16)
    engine.runner.drafter.proposers[0]._ranker._by_column = lambda spec: spec._replace(edits=None)
    forced = {row: Sampling(4, logit_bias={token_ids[row + 1]: 100.0}) for row in rows}
    engine.finish(*(Request(row, token_ids[: row + 1], forced[row]) for row in rows))
    for row in rows:
        chain = [expected[f"{depth}_columns"][row, 0] for depth in ("draft", "second_draft")]
        assert engine.drafts[row][row + 2] == chain


def test_an_assistant_for_another_model_is_refused(model, tmp_path):
    drafts = {"speculative_config": {"model": model / "assistant"}}
    with pytest.raises(InputError, match="reads a KV cache of a shape that this model lacks"):
        InProcess(tiny.copy_saved_model(tmp_path, "gemma4_text-moe"), **drafts)
    with pytest.raises(InputError, match='name it as "model" in speculative_config'):
        InProcess(model / "assistant")
    edit_json(model / "assistant/config.json", backbone_hidden_size=64)
    with pytest.raises(InputError, match=r"hidden size \(259, 64\); this model has \(259, 40\)"):
        InProcess(model, **drafts)
