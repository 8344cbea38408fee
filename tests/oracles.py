"""Independent answers to compare with: transformers' recorded logits, and the head in autograd.

Verification hides a miswired drafter, so tests of speculation compare the drafts with these.
"""

import numpy as np
import paddle

from fastdeploy_mtp.ipc.messages import Request, Sampling
from fastdeploy_mtp.loader.mtp_heads import open_trained_head
from fastdeploy_mtp.loader.paddle_layout import open_checkpoint
from fastdeploy_mtp.models.families import read_model_config
from fastdeploy_mtp.models.vocabulary import read_embeddings
from fastdeploy_mtp.quantization.weights import dequantize_int8, quantize_int8
from fastdeploy_mtp.training.head import TrainableHead, Unroll
from fastdeploy_mtp.worker.scoring import prefill
from tests.support import InProcess, all_logits, fixed_drafts
from tests.tiny import REFERENCE


def recorded(name):
    return np.load(REFERENCE / f"{name}.npz")


def errors(runner, reference, mask):
    offsets = reference["offsets"].tolist() if mask == "blocks" else None
    logits = all_logits(runner, reference["token_ids"].tolist(), offsets)
    ours = np.take_along_axis(logits, reference[f"{mask}_columns"].astype(int), axis=1)
    return np.abs(ours - reference[f"{mask}_logits"])


def tolerance(device):
    """Mean error. The cpu back end keeps KV in fp16, and AVX-512 rounds activations to bf16."""
    return {None: 1e-4, "avx512": 4e-2}.get(device.get("cpu_isa"), 5e-3)


def watch_head_logits(engine):
    """Returns a list, to which each pass of the head adds the logits of its first row."""
    head, found = engine.runner.drafter.proposers[0]._head, []
    rank_drafts = engine.runner.backend.rank_drafts

    def keep_head_logits(logits, *others):
        if logits is head.logits:
            found.append(logits.read(1)[0].copy())
        rank_drafts(logits, *others)

    engine.runner.backend.rank_drafts = keep_head_logits
    return found


def head_errors(engine, model, rows=range(0, 139, 6)):
    """Each prefix is a request of its own, whose first head pass gives that row's logits."""
    expected, found = np.load(model / "expected.npz"), watch_head_logits(engine)
    token_ids, logits = expected["token_ids"].tolist(), []
    for row in rows:
        found.clear()
        forced = Sampling(3, logit_bias={token_ids[row + 1]: 100.0})
        engine.finish(Request(1000 + row, token_ids[: row + 1], forced))
        logits.append(found[0][expected["draft_columns"][row]])
    return np.abs(logits - expected["draft_logits"][rows])


def share_of_drafts_as_trained(engine, request, model, head_folder):
    """Of the chains that the engine drafted, those that the training code's head also gives.

    That is a second implementation, with no cache and no catching up.
    """
    config, tokens = read_model_config(model), request.prompt_token_ids + engine.tokens(0)
    stored = open_trained_head(head_folder, config)
    head = TrainableHead(config, np.zeros(config.hidden_size), 512, stored.aux_layers)
    head.load(stored.trained)
    runner = InProcess(
        model, backend="portable", speculative_config=fixed_drafts(1, head_folder)
    ).runner
    hidden, aux = prefill(runner, tokens), runner.target.model.aux_hidden_states
    aux = np.hstack([aux[layer].read(len(tokens)) for layer in stored.aux_layers])
    table, lm_head = (
        each.astype("f4") for each in read_embeddings(open_checkpoint(model, config), config)
    )
    draft_ids = stored.trained.draft_token_ids()
    lm_head = dequantize_int8(*quantize_int8(lm_head[draft_ids]))

    agrees = []
    for position, drafts in engine.drafts[0].items():
        count = position - 1
        batch = Unroll(
            paddle.to_tensor(hidden[:count]),
            paddle.to_tensor(aux[:count]),
            paddle.to_tensor(table[tokens[1:position]]),
            np.arange(count),
            [count],
            np.array([count - 1]),
            [1],
            [paddle.to_tensor(table[[token]]) for token in drafts[:-1]],
        )
        expected = [draft_ids[np.argmax(lm_head @ s.numpy()[0])] for s in head.unroll(batch)]
        agrees.append(expected == drafts)
    assert len({drafts[0] for drafts in engine.drafts[0].values()}) > 3
    return np.mean(agrees)
