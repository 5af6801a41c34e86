"""The engine for an ensemble of PyTorch modules.

The rows, the vote tallies and the early-exit rule all stay on the members' device.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.model.members.ensemble import MemberEnsemble
from earlyvote.model.members.member import (
    NOT_NUMBERS,
    NOT_PROBABILITIES,
    SHARE_TOLERANCE,
    SUM_TOLERANCE,
    Member,
    unknown_label,
)
from earlyvote.model.rules.pairwise import NEVER
from earlyvote.model.rules.stop_rule import NEAR_TIE, OPEN, StopRule
from earlyvote.model.scorers.members import MemberScorer
from earlyvote.runtime.engine import BreakTies, Engine
from earlyvote.runtime.members.modules import ask_module, evaluating, home_of, to_tensor
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.voting import settle
from earlyvote.support.aliases import RowsLike

_BATCH_CELLS, _BLOCK_CELLS = 1 << 20, 1 << 26
# A block has several batches, so that the few rows still open at a late check share one call.
_BLOCK_BATCHES = 16
_BAD_LABEL, _NOT_NUMBERS, _NOT_PROBABILITIES = 1, 2, 3


class TorchEngine(Engine):
    def __init__(self, scorer: MemberScorer) -> None:
        super().__init__(scorer)
        self.ensemble = scorer.ensemble

    def decide(
        self,
        X: RowsLike,
        rule: StopRule,
        break_ties: BreakTies,
        n_jobs: int | None,
        with_scores: bool,
    ) -> Outcome:
        X = read_items(X)
        outcome = Outcome.empty(count_items(X), self.n_scores, with_scores)
        with evaluating(member.model for member in self.ensemble.members):
            for start, stop, vote in self._blocks(X):
                out = outcome.part(start, stop)
                vote.run(rule, out)
                if len(tied := np.flatnonzero(out.verdicts == NEAR_TIE)):
                    out.verdicts[tied] = break_ties(vote.full_vote(tied))
        return outcome

    def scores(self, X: RowsLike, n_jobs: int | None) -> NDArray[np.float64]:
        X = read_items(X)
        shares = np.empty((count_items(X), self.n_scores))
        with evaluating(member.model for member in self.ensemble.members):
            for start, stop, vote in self._blocks(X):
                shares[start:stop] = vote.full_vote(np.arange(stop - start))
        return shares

    def _blocks(self, X: Any) -> Iterator[tuple[int, int, "_BlockVote"]]:
        n_rows = count_items(X)
        if n_rows == 0:
            return
        # Looked up on each call, since the user may move the modules at any time.
        homes = [home_of(member.model) for member in self.ensemble.members]
        devices = {device for device, _ in homes if device is not None}
        if len(devices) > 1:
            raise ValueError(
                f"The members are on different devices ({', '.join(sorted(map(str, devices)))}). "
                "Move them all to one."
            )
        device = (
            devices.pop() if devices else X.device if torch.is_tensor(X) else torch.device("cpu")
        )
        dtypes = [dtype for _, dtype in homes]
        cells = max(_count_cells(to_tensor(pick_items(X, np.arange(1)), None, None)), 1)
        batch = self.ensemble.batch_size or min(max(_BATCH_CELLS // cells, 64), 1024)
        size = batch * min(max(_BLOCK_CELLS // (cells * batch), 1), _BLOCK_BATCHES)
        for start in range(0, n_rows, size):
            stop = min(start + size, n_rows)
            block = pick_items(X, np.arange(start, stop))
            block = to_tensor(block, device, dtypes[0] if len(set(dtypes)) == 1 else None)
            yield start, stop, _BlockVote(self.ensemble, block, device, dtypes, batch)


def _count_cells(row: Any) -> int:
    if isinstance(row, Mapping):
        return sum(map(_count_cells, row.values()))
    return math.prod(getattr(row, "shape", ()))


def _pick(block: Any, rows: torch.Tensor) -> Any:
    if isinstance(block, Mapping):
        return {name: _pick(part, rows) for name, part in block.items()}
    if torch.is_tensor(block):
        return block.index_select(0, rows)  # A copy, so a module may change its input in place.
    return [block[row] for row in rows.tolist()]


class _BlockVote:
    """The vote on one block of rows.

    Invalid answers are recorded on the device, and raised when the host next synchronises with it.
    """

    def __init__(
        self,
        ensemble: MemberEnsemble,
        block: Any,
        device: torch.device,
        dtypes: list[torch.dtype | None],
        batch: int,
    ) -> None:
        self._ensemble, self._block, self._dtypes, self._batch = ensemble, block, dtypes, batch
        self._device = device
        self._float = torch.float32 if device.type == "mps" else torch.float64
        self._faults = torch.zeros(len(ensemble.members), dtype=torch.int64, device=device)
        self._indices = torch.arange(len(ensemble.labels), device=device)
        is_numeric = ensemble.labels.dtype.kind in "fiub"
        self._labels = (
            self._send(ensemble.labels.astype(float), self._float) if is_numeric else None
        )

    def run(self, rule: StopRule, out: Outcome) -> None:
        n_rows, asked, weights = len(out.verdicts), 0, self._ensemble.describe().rule_weights
        rows, enough = torch.arange(n_rows, device=self._device), self._send(rule.enough)
        tallies = self._zeros(n_rows)
        winners, n_members = torch.empty_like(rows), torch.empty_like(rows)
        for check, end in enumerate(rule.checks.tolist()):
            for index in rule.order[asked:end].tolist():
                votes = self._votes(index, rows).to(self._float)
                tallies.index_add_(0, rows, votes, alpha=1 if weights is None else weights[index])
            if rule.too_few_below is None:
                verdicts = self._judge(tallies.index_select(0, rows), rule, check, enough[check])
                n_open = int(self._wait((verdicts == OPEN).sum()[None])[0])
            else:
                verdicts, n_open = self._judge_on_host(tallies.index_select(0, rows), rule, check)
            winners.index_copy_(0, rows, verdicts)
            n_members.index_fill_(0, rows, end)
            if n_open == 0:
                break
            # Sort to find the open rows, since `nonzero` would synchronise a second time.
            open_first = torch.argsort((verdicts != OPEN).to(torch.int32), stable=True)
            rows, asked = rows.index_select(0, open_first[:n_open]), end
        results = [winners[:, None], n_members[:, None], *([tallies] if len(out.scores) else [])]
        fetched = torch.cat([part.to(self._float) for part in results], 1).cpu().numpy()
        out.verdicts[:], out.n_members[:] = fetched[:, 0], fetched[:, 1]
        if len(out.scores):
            out.scores[:] = fetched[:, 2:]

    def full_vote(self, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return all members' mean probabilities, or their votes, summed in the members' order."""
        ensemble, on_device = self._ensemble, self._send(rows)
        weights = np.ones(len(ensemble.members)) if ensemble.weights is None else ensemble.weights
        total = self._zeros(len(rows))
        for index, weight in enumerate(weights.tolist()):
            total += self._votes(index, on_device).to(self._float) * weight
        scores = self._wait(total.ravel()).reshape(total.shape).astype(np.float64)
        return np.asarray(scores / weights.sum() if ensemble.soft else scores)

    def _judge(
        self, tallies: torch.Tensor, rule: StopRule, check: int, enough: torch.Tensor
    ) -> Any:
        """Apply the test that `StopRule` describes, with tensor operations."""
        top, second = torch.nn.functional.pad(tallies, (0, 1)).topk(2).values.unbind(1)
        if rule.cuts is None:
            leader, stops = tallies.argmax(1), top - second > float(rule.margins[check])
        else:
            above = tallies[:, 1] > float(rule.cuts[check, 1])
            leader, stops = above.long(), above | (tallies[:, 1] < float(rule.cuts[check, 0]))
        if check == len(rule.checks) - 1:
            return torch.where(stops, leader, NEAR_TIE)
        column = second.ceil().long().clamp(0, len(enough) - 1)
        needed = enough.index_select(0, column)
        stops |= (top >= needed) & (needed < NEVER)  # Weighted votes can exceed NEVER.
        return torch.where(stops & ((tallies > 0).sum(1) <= rule.max_voted), leader, OPEN)

    def _judge_on_host(self, tallies: torch.Tensor, rule: StopRule, check: int) -> tuple[Any, int]:
        """Apply the rule on the host, the only place where the exact agreement probability runs.

        The check's one synchronisation copies the tallies to the host.
        """
        counts = self._wait(tallies.ravel()).reshape(tallies.shape).astype(np.float64)
        out = Outcome.empty(len(counts), 0, with_scores=False)
        rows, refinement = np.arange(len(counts), dtype=np.intp), rule.refinement(counts.shape[1])
        n_open = settle(counts, rows, check, rule.arrays, refinement, out.verdicts, out.n_members)
        return self._send(out.verdicts), n_open

    def _votes(self, index: int, rows: torch.Tensor) -> Any:
        member, parts = self._ensemble.members[index], []
        for part in rows.split(self._batch):
            batch = to_tensor(_pick(self._block, part), self._device, self._dtypes[index])
            answer = ask_module(member, batch)
            member.check_shape(
                tuple(answer.shape), len(part), len(self._indices), self._ensemble.soft
            )
            parts.append(answer)
        votes, fault = self._read(member, torch.cat(parts))
        self._faults[index] = torch.maximum(self._faults[index], fault)
        return votes

    def _read(self, member: Member, answer: torch.Tensor) -> tuple[Any, Any]:
        ensemble = self._ensemble
        if answer.ndim == 1:
            if self._labels is None:
                raise member.failure(unknown_label("a number", ensemble.labels))
            votes = answer.to(self._float)[:, None] == self._labels
            return votes, ~votes.any(1).all() * _BAD_LABEL
        if not ensemble.soft:
            votes = answer.to(self._float).argmax(1, keepdim=True) == self._indices
            return votes, answer.isnan().any() * _NOT_NUMBERS
        if ensemble.outputs == "logits":
            votes = answer.to(self._float).softmax(1)
            return votes, votes.isnan().any() * _NOT_NUMBERS
        wrong = (answer.min() < 0) | (answer.max() > 1 + SHARE_TOLERANCE)
        if ensemble.outputs is None:
            wrong |= (answer.sum(1) - 1).abs().max() > SUM_TOLERANCE
        return answer, torch.where(
            answer.isfinite().all(), wrong * _NOT_PROBABILITIES, _NOT_NUMBERS
        )

    def _wait(self, values: torch.Tensor) -> NDArray[Any]:
        """Copy values to the host, and raise for the first member that gave an invalid answer."""
        fetched: NDArray[Any] = torch.cat([values, self._faults.to(values.dtype)]).cpu().numpy()
        faults = fetched[len(values) :]
        if faults.any():
            index = int(faults.nonzero()[0][0])
            causes = {
                _BAD_LABEL: unknown_label("in a 1-D result", self._ensemble.labels),
                _NOT_NUMBERS: NOT_NUMBERS,
                _NOT_PROBABILITIES: NOT_PROBABILITIES,
            }
            raise self._ensemble.members[index].failure(causes[int(faults[index])])
        return fetched[: len(values)]

    def _send(self, array: NDArray[Any], dtype: torch.dtype | None = None) -> Any:
        return torch.tensor(array, dtype=dtype).to(self._device, non_blocking=True)

    def _zeros(self, n_rows: int) -> Any:
        return torch.zeros((n_rows, len(self._indices)), dtype=self._float, device=self._device)
