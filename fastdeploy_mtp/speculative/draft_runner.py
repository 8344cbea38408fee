"""Lays out and runs a draft model's passes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastdeploy_mtp.backend import NO_PARENT, Backend
from fastdeploy_mtp.ipc.messages import NO_STATE
from fastdeploy_mtp.models.draft_model import DraftModel
from fastdeploy_mtp.models.rows import make_rows, slot_of
from fastdeploy_mtp.speculative.cost import Work
from fastdeploy_mtp.speculative.draft_cache import DraftSequence, Path

Place = tuple[DraftSequence, Path]  # An empty path is the last real token.


class _Row(NamedTuple):
    sequence: DraftSequence
    position: int
    path: Path = ()  # of a draft


class DraftRunner:
    def __init__(self, backend: Backend, model: DraftModel) -> None:
        decoder, self._limits = model.decoder, model.limits
        self.logits = decoder.logits
        self._rows = rows = make_rows(backend, model.limits)
        self._num_sampled = backend.buffer((1,), "int32")
        self._sampled_rows = backend.buffer((model.limits.sampled_tokens,), "int32")
        if rows.draft_slots is not None:
            rows.draft_slots.write([-1] * model.limits.tokens)  # No draft is ever replayed.

        def through_layers() -> None:
            decoder.embed(rows)
            decoder.stack.forward(rows)

        def to_logits() -> None:
            through_layers()
            decoder.normalize(rows.count)
            decoder.compute_logits(self._num_sampled, self._sampled_rows)

        self._through_layers, self._to_logits = map(backend.record, (through_layers, to_logits))

    def run_every_size(self) -> None:
        """So that no request meets a slow first run. Everything is written to block 0."""
        limits = self._limits
        most = min(limits.tokens, limits.context) - 2
        blocks = [0] * -(-most // limits.block_size)
        for count in {min(most, 1 << shift) for shift in range(most.bit_length() + 1)}:
            for is_predicting in (False, True):
                text = [0] * (count + (not is_predicting))
                sequence = DraftSequence(b"", token_ids=text, block_ids=blocks, states=[0, 1])
                if is_predicting:
                    self.predict([(sequence, ())])
                else:
                    self.catch_up([sequence])

    def catch_up(self, sequences: Sequence[DraftSequence]) -> Work:
        """Computes real tokens, as many as fit one pass, but leaves each sequence its last."""
        rows: list[_Row] = []
        for sequence in sequences:
            start = sequence.num_computed
            end = min(len(sequence.token_ids) - 1, start + self._limits.tokens - len(rows))
            rows += [_Row(sequence, position) for position in range(start, end)]
            sequence.num_computed = end
        work = self._describe(rows, keeps_states=True)
        self._through_layers()
        return work

    def predict(self, wanted: Sequence[Place]) -> tuple[list[Place], Work]:
        """Fills a row of `logits` after each place that fits, and returns those. Best comes first.

        Drafts of earlier passes are not run again, except that a recurrent state must be taken
        along the whole path each time.
        """
        taken: list[Place] = []
        paths: dict[DraftSequence, dict[Path, None]] = {}
        room, reruns = self._limits.tokens, self._limits.has_states
        for sequence, path in wanted[: self._limits.sampled_tokens]:
            behind = len(sequence.token_ids) - sequence.num_computed
            most_rows = len(path) + (0 if sequence in paths else 1 + behind)
            if most_rows > room or not sequence.has_room_for(path):
                continue
            room -= most_rows
            taken.append((sequence, path))
            own = paths.setdefault(sequence, {})
            for prefix in (path[:end] for end in range(len(path) + 1)):
                is_new = bool(prefix) and prefix not in sequence.offsets
                if is_new:
                    sequence.place(prefix)
                if is_new or reruns or prefix == path:
                    own[prefix] = None
        if not taken:
            return [], Work(0, 0, 0)
        rows = self._rows_for(paths)
        work = self._describe(rows, keeps_states=False)
        index_of = {(row.sequence, row.path): index for index, row in enumerate(rows)}
        self._num_sampled.write([len(taken)])
        self._sampled_rows.write([index_of[place] for place in taken])
        self._to_logits()
        return taken, work

    def _rows_for(self, paths: Mapping[DraftSequence, Mapping[Path, None]]) -> list[_Row]:
        rows = []
        for sequence, own in paths.items():
            length = len(sequence.token_ids)
            start = min(sequence.num_computed, length - (() in own))
            rows += [_Row(sequence, position) for position in range(start, length)]
            rows += [_row_of(sequence, path) for path in sorted(own, key=len) if path]
            if not self._limits.has_states:
                sequence.num_computed = length
        return rows

    def _describe(self, real: Sequence[_Row], keeps_states: bool) -> Work:
        # Attention finds ancestors through rows, so those of earlier passes follow the real rows.
        listed, parents = list(real), []
        index_of = {row: index for index, row in enumerate(real)}
        for row in listed:
            parent = _row_of(row.sequence, row.path[:-1]) if row.path else None
            if parent and parent not in index_of:
                index_of[parent] = len(listed)
                listed.append(parent)
            parents.append(index_of[parent] if parent else NO_PARENT)
        tables = {each: at for at, each in enumerate(dict.fromkeys(row.sequence for row in real))}
        slots, ends = list(map(self._slot_of, listed)), [row.position + 1 for row in real]

        rows = self._rows
        rows.count.write([len(real)])
        rows.token_ids.write([path[-1] if path else s.token_ids[at] for s, at, path in real])
        rows.positions.write([row.position for row in listed])
        rows.parents.write(parents)
        rows.table_of_row.write([tables[row.sequence] for row in real])
        for view, window in ((rows, self._limits.context), (rows.windowed, self._limits.window)):
            if view and window:
                view.slots.write(slots)
                view.key_ranges.write(
                    [edge for end in ends for edge in (max(0, end - window), end)]
                )
                for sequence, table in tables.items():
                    view.block_tables.write_row(table, sequence.block_ids)
        if rows.recurrent:
            begun = {row.sequence for row in real if not row.position}
            sources = [NO_STATE if s in begun else s.states[0] for s, _, _ in real]
            rows.recurrent.sources.write(sources)
            rows.recurrent.states.write([s.states[not keeps_states] for s, _, _ in real])
        return Work(len(real), sum(ends), sum(len(each.token_ids) for each in tables))

    def _slot_of(self, row: _Row) -> int:
        sequence, place = row.sequence, row.position
        if row.path:
            place = len(sequence.token_ids) - 1 + sequence.offsets[row.path]
        return slot_of(sequence.block_ids, self._limits.block_size, place)


def _row_of(sequence: DraftSequence, path: Path) -> _Row:
    return _Row(sequence, len(sequence.token_ids) - 1 + len(path), path)
