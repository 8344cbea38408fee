"""Chooses the drafts that are worth taking on to a pipeline's next stage."""

from bisect import bisect_left

import numpy as np

from fastdeploy_mtp.backend import NO_PARENT
from fastdeploy_mtp.config import SpeculativeConfig
from fastdeploy_mtp.distributed.layout import select_rows
from fastdeploy_mtp.ipc.stage_messages import Pass, Pruning
from fastdeploy_mtp.models.probe import Probe
from fastdeploy_mtp.speculative.drafter import DraftCost
from fastdeploy_mtp.worker.batch import Batch, Sampled

_LATER_SHARE = 0.7  # of a draft's price: roughly what pruning it still saves
_FIXED_THRESHOLD = 0.04  # Without the adaptive budget there is no price.


def pruning_threshold(config: SpeculativeConfig, cost: DraftCost | None) -> float:
    """The least chance of acceptance at which a draft goes on to the next stage."""
    if config.prune_below:
        return config.prune_below
    return min(_LATER_SHARE * cost.marginal_price, 1.0) if cost else _FIXED_THRESHOLD


def priors(batch: Batch) -> np.ndarray:
    """The drafter's estimate of each row's chance of being accepted, if its parent is."""
    chances = np.ones(len(batch.token_ids), np.float32)
    for (root, _, size), drafts in zip(batch.sampled, batch.drafts, strict=True):
        chances[root + 1 : root + size] = [node.conditional for node in drafts]
    return chances


def path_chances(parents: np.ndarray, conditionals: np.ndarray) -> np.ndarray:
    """Each row's chance of being accepted, which is never above its parent's."""
    chances = conditionals.tolist()
    for row, parent in enumerate(parents.tolist()):
        chances[row] = 1.0 if parent == NO_PARENT else chances[row] * chances[parent]
    return np.array(chances)


def survivors(parents: np.ndarray, conditionals: np.ndarray, threshold: float) -> np.ndarray:
    """A mask. It holds every row that is no draft, and the parent of every draft that it holds."""
    return path_chances(parents, conditionals) >= threshold


def prune(message: Pass, pruning: Pruning, probe: Probe) -> None:
    """Drops from the message the drafts that the probe finds unlikely."""
    layout = message.layout
    conditionals = probe.judge(message.states, layout.parents, pruning.priors)
    is_kept = survivors(layout.parents, conditionals, pruning.threshold)
    if is_kept.all():
        return
    message.layout = select_rows(layout, is_kept)
    message.states = message.states[is_kept]
    if message.per_layer_inputs is not None:
        message.per_layer_inputs = message.per_layer_inputs[is_kept]
    message.aux_hidden_states = {
        index: states[is_kept] for index, states in message.aux_hidden_states.items()
    }
    message.pruning = Pruning(pruning.priors[is_kept], pruning.threshold, pruning.origins[is_kept])


def keep_rows(batch: Batch, rows: list[int]) -> None:
    """Drops the same drafts from the driver's batch. No row changes its slot."""
    new_row = {NO_PARENT: NO_PARENT} | {row: index for index, row in enumerate(rows)}
    for values in (
        batch.token_ids,
        batch.positions,
        batch.slots,
        batch.table_of_row,
        batch.next_tokens,
        batch.window_slots,
        batch.last_visible,
        batch.source_states,
        batch.states,
        batch.draft_slots,
    ):
        values[:] = values and [values[row] for row in rows]
    batch.rope_positions = batch.rope_positions and [batch.rope_positions[row] for row in rows]
    batch.next_images = {new_row[row]: each for row, each in batch.next_images.items()}
    batch.parents = [new_row[batch.parents[row]] for row in rows]
    pairs = zip(batch.sampled_rows, batch.sample_specs, strict=True)
    batch.sample_specs = [spec for row, spec in pairs if row in new_row]
    batch.sampled_rows = [new_row[row] for row in batch.sampled_rows if row in new_row]
    for index, (root, _, size) in enumerate(batch.sampled):
        drafts = [n for row, n in enumerate(batch.drafts[index], root + 1) if row in new_row]
        first_sample = bisect_left(batch.sampled_rows, new_row[root])
        batch.sampled[index] = Sampled(new_row[root], first_sample, size and 1 + len(drafts))
        batch.drafts[index] = drafts
