"""A deep ensemble. Rows, tallies and the rule stay on the members' device."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from earlyvote.inputs.items import count_items, pick_items, read_items
from earlyvote.members.ensemble import MemberEnsemble
from earlyvote.members.member import (
    NOT_NUMBERS,
    NOT_PROBABILITIES,
    SHARE_TOLERANCE,
    SUM_TOLERANCE,
    Member,
    unknown_label,
)
from earlyvote.members.modules import ask_module, evaluating, home_of, to_tensor
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import NEAR_TIE, OPEN, StopRule
from earlyvote.rules.voting import settle

_BATCH_CELLS, _BLOCK_CELLS = 1 << 20, 1 << 26
_BLOCK_BATCHES = 16  # Several, so that the few rows open at a late check share one call.
_BAD_LABEL, _NOT_NUMBERS, _NOT_PROBABILITIES = 1, 2, 3


class TorchEngine:
    def __init__(self, panel: MemberEnsemble) -> None:
        self.panel, self.voters = panel, panel.voters

    def decide(self, X: Any, boundary: StopRule, n_jobs: int | None, with_votes: bool) -> Outcome:
        X = read_items(X)
        outcome = Outcome.empty(count_items(X), self.voters.n_classes, with_votes)
        with evaluating(member.model for member in self.panel.members):
            for start, stop, vote in self._blocks(X):
                out = outcome.part(start, stop)
                vote.run(boundary, out)
                if len(tied := np.flatnonzero(out.winners == NEAR_TIE)):
                    out.winners[tied] = self.panel.winners(vote.full_vote(tied), boundary.threshold)
        return outcome

    def probabilities(self, X: Any, n_jobs: int | None) -> NDArray[np.float64]:
        X = read_items(X)
        shares = np.empty((count_items(X), self.voters.n_classes))
        with evaluating(member.model for member in self.panel.members):
            for start, stop, vote in self._blocks(X):
                shares[start:stop] = vote.full_vote(np.arange(stop - start))
        return self.panel.shares(shares)

    def _blocks(self, X: Any) -> Iterator[tuple[int, int, "_BlockVote"]]:
        n_rows = count_items(X)
        if n_rows == 0:
            return
        # Looked up on each call, since the user may move the modules at any time.
        homes = [home_of(member.model) for member in self.panel.members]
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
        batch = self.panel.batch_size or min(max(_BATCH_CELLS // cells, 64), 1024)
        size = batch * min(max(_BLOCK_CELLS // (cells * batch), 1), _BLOCK_BATCHES)
        for start in range(0, n_rows, size):
            stop = min(start + size, n_rows)
            block = pick_items(X, np.arange(start, stop))
            block = to_tensor(block, device, dtypes[0] if len(set(dtypes)) == 1 else None)
            yield start, stop, _BlockVote(self.panel, block, device, dtypes, batch)

    def to_plain(self) -> dict[str, Any]:
        return {"kind": "torch", "panel": self.panel.to_plain()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "TorchEngine":
        return cls(MemberEnsemble.from_plain(plain["panel"]))


def _count_cells(row: Any) -> int:
    if isinstance(row, Mapping):
        return sum(map(_count_cells, row.values()))
    return math.prod(getattr(row, "shape", ()))


def _pick(block: Any, rows: Any) -> Any:
    if isinstance(block, Mapping):
        return {name: _pick(part, rows) for name, part in block.items()}
    if torch.is_tensor(block):
        return block.index_select(0, rows)  # A copy, so a module may change its input in place.
    return [block[row] for row in rows.tolist()]


class _BlockVote:
    """The vote on one block. Faults are noted on the device, and read when the host next waits."""

    def __init__(
        self, panel: MemberEnsemble, block: Any, device: Any, dtypes: list[Any], batch: int
    ) -> None:
        self._panel, self._block, self._dtypes, self._batch = panel, block, dtypes, batch
        self._device = device
        self._float = torch.float32 if device.type == "mps" else torch.float64
        self._faults = torch.zeros(len(panel.members), dtype=torch.int64, device=device)
        self._indices = torch.arange(len(panel.labels), device=device)
        is_numeric = panel.labels.dtype.kind in "fiub"
        self._labels = self._send(panel.labels.astype(float), self._float) if is_numeric else None

    def run(self, boundary: StopRule, out: Outcome) -> None:
        n_rows, asked, weights = len(out.winners), 0, self._panel.voters.rule_weights
        rows, enough = torch.arange(n_rows, device=self._device), self._send(boundary.enough)
        tallies = self._zeros(n_rows)
        winners, n_members = torch.empty_like(rows), torch.empty_like(rows)
        for check, end in enumerate(boundary.checks.tolist()):
            for index in boundary.order[asked:end].tolist():
                votes = self._votes(index, rows).to(self._float)
                tallies.index_add_(0, rows, votes, alpha=1 if weights is None else weights[index])
            if boundary.too_few_below is None:
                verdicts = self._judge(
                    tallies.index_select(0, rows), boundary, check, enough[check]
                )
                n_open = int(self._wait((verdicts == OPEN).sum()[None])[0])
            else:
                verdicts, n_open = self._judge_on_host(
                    tallies.index_select(0, rows), boundary, check
                )
            winners.index_copy_(0, rows, verdicts)
            n_members.index_fill_(0, rows, end)
            if n_open == 0:
                break
            # Sorting finds the open rows without the second wait that `nonzero` would need.
            open_first = torch.argsort((verdicts != OPEN).to(torch.int32), stable=True)
            rows, asked = rows.index_select(0, open_first[:n_open]), end
        results = [winners[:, None], n_members[:, None], *([tallies] if len(out.votes) else [])]
        fetched = torch.cat([part.to(self._float) for part in results], 1).cpu().numpy()
        out.winners[:], out.n_members[:] = fetched[:, 0], fetched[:, 1]
        if len(out.votes):
            out.votes[:] = fetched[:, 2:]

    def full_vote(self, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """Give all members' mean probabilities, or their votes, summed in the list's order."""
        panel, on_device = self._panel, self._send(rows)
        weights = np.ones(len(panel.members)) if panel.weights is None else panel.weights
        total = self._zeros(len(rows))
        for index, weight in enumerate(weights.tolist()):
            total += self._votes(index, on_device).to(self._float) * weight
        scores = self._wait(total.ravel()).reshape(total.shape).astype(np.float64)
        return np.asarray(scores / weights.sum() if panel.soft else scores)

    def _judge(self, tallies: Any, boundary: StopRule, check: int, enough: Any) -> Any:
        """The test that `StopRule` describes, in tensors."""
        top, second = torch.nn.functional.pad(tallies, (0, 1)).topk(2).values.unbind(1)
        if boundary.cuts is None:
            leader, stops = tallies.argmax(1), top - second > float(boundary.margins[check])
        else:
            above = tallies[:, 1] > float(boundary.cuts[check, 1])
            leader, stops = above.long(), above | (tallies[:, 1] < float(boundary.cuts[check, 0]))
        if check == len(boundary.checks) - 1:
            return torch.where(stops, leader, NEAR_TIE)
        column = second.ceil().long().clamp(0, len(enough) - 1)
        stops |= top >= enough.index_select(0, column)
        return torch.where(stops & ((tallies > 0).sum(1) <= boundary.max_voted), leader, OPEN)

    def _judge_on_host(self, tallies: Any, boundary: StopRule, check: int) -> tuple[Any, int]:
        """Eq. 2 itself runs only on the host, so this check's one wait brings the tallies over."""
        counts = self._wait(tallies.ravel()).reshape(tallies.shape).astype(np.float64)
        out = Outcome.empty(len(counts), 0, with_votes=False)
        rule = boundary.arrays, boundary.refinement(counts.shape[1])
        n_open = settle(counts, np.arange(len(counts)), check, *rule, *out[:2])
        return self._send(out.winners), n_open

    def _votes(self, index: int, rows: Any) -> Any:
        member, parts = self._panel.members[index], []
        for part in rows.split(self._batch):
            batch = to_tensor(_pick(self._block, part), self._device, self._dtypes[index])
            answer = ask_module(member, batch)
            member.check_shape(tuple(answer.shape), len(part), len(self._indices), self._panel.soft)
            parts.append(answer)
        votes, fault = self._read(member, torch.cat(parts))
        self._faults[index] = torch.maximum(self._faults[index], fault)
        return votes

    def _read(self, member: Member, answer: Any) -> tuple[Any, Any]:
        panel = self._panel
        if answer.ndim == 1:
            if self._labels is None:
                raise member.failure(unknown_label("a number", panel.labels))
            votes = answer.to(self._float)[:, None] == self._labels
            return votes, ~votes.any(1).all() * _BAD_LABEL
        if not panel.soft:
            votes = answer.to(self._float).argmax(1, keepdim=True) == self._indices
            return votes, answer.isnan().any() * _NOT_NUMBERS
        if panel.outputs == "logits":
            votes = answer.to(self._float).softmax(1)
            return votes, votes.isnan().any() * _NOT_NUMBERS
        wrong = (answer.min() < 0) | (answer.max() > 1 + SHARE_TOLERANCE)
        if panel.outputs is None:
            wrong |= (answer.sum(1) - 1).abs().max() > SUM_TOLERANCE
        return answer, torch.where(
            answer.isfinite().all(), wrong * _NOT_PROBABILITIES, _NOT_NUMBERS
        )

    def _wait(self, values: Any) -> NDArray[Any]:
        """Bring values to the host, and raise for the first member at fault."""
        fetched: NDArray[Any] = torch.cat([values, self._faults.to(values.dtype)]).cpu().numpy()
        faults = fetched[len(values) :]
        if faults.any():
            index = int(faults.nonzero()[0][0])
            causes = {
                _BAD_LABEL: unknown_label("in a 1-D result", self._panel.labels),
                _NOT_NUMBERS: NOT_NUMBERS,
                _NOT_PROBABILITIES: NOT_PROBABILITIES,
            }
            raise self._panel.members[index].failure(causes[int(faults[index])])
        return fetched[: len(values)]

    def _send(self, array: NDArray[Any], dtype: Any = None) -> Any:
        return torch.tensor(array, dtype=dtype).to(self._device, non_blocking=True)

    def _zeros(self, n_rows: int) -> Any:
        return torch.zeros((n_rows, len(self._indices)), dtype=self._float, device=self._device)
