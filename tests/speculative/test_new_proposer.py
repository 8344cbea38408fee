"""The drafter that CONTRIBUTING.md shows, added just as it says."""

import re

import pytest

from fastdeploy_mtp.config import PROPOSERS
from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.speculative import proposers
from fastdeploy_mtp.speculative.acceptance import AcceptanceModel
from fastdeploy_mtp.speculative.budget import FixedBudget
from fastdeploy_mtp.speculative.proposer import DraftStep
from tests.support import ROOT, InProcess, new_tree, set_costs


def test_one_file_and_one_line_add_a_drafter(tiny_model, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    [source] = [block for block in blocks if "(Proposer)" in block]
    (tmp_path / "repeat.py").write_text(source)
    monkeypatch.setattr(proposers, "__path__", [*proposers.__path__, str(tmp_path)])
    monkeypatch.setitem(PROPOSERS, "repeat", ("repeat",))

    engine = InProcess(tiny_model, speculative_config={"method": "repeat"})
    set_costs(engine, free_tokens=8)
    engine.finish(Request(0, [1, 2], Sampling(60, logit_bias={3: 100.0})))
    assert engine.tokens(0) == [3] * 60 and engine.accepted(0) > 35
    assert {source for delta in engine.deltas[0] for source in delta.accepted} == {"repeat"}

    # Where it is always wrong, the engine learns to verify few of its drafts.
    engine.finish(Request(1, [1, 2], Sampling(200, temperature=50.0)))
    drafted = [delta.num_drafted for delta in engine.deltas[1]]
    assert max(drafted[:10]) > 3 and max(drafted[-50:]) <= 1


@pytest.mark.parametrize("token", [-1, 9])
def test_a_draft_outside_the_vocabulary_is_named(token):
    step = DraftStep(0, [tree := new_tree([0])], FixedBudget([tree]), AcceptanceModel(), 9)
    with pytest.raises(ValueError, match=f"drafted token {token}, but the vocabulary has 9"):
        step.add(tree, tree.root, token)
    with pytest.raises(ValueError, match="drafted token"):
        step.add_ranked(tree, tree.root, [(token, 0.5)])
