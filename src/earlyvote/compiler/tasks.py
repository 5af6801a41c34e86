"""Giving formulas their slots, and listing a program's tasks in an order in which they can run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from earlyvote.inputs.column import NUMBER_KINDS
from earlyvote.model.steps.formulas import (
    REFUSED,
    Code,
    Coder,
    Computed,
    Embedded,
    Formula,
    Joint,
    Labels,
    NotFusableError,
    Number,
    Parsed,
    Source,
    Tabled,
    Trace,
)
from earlyvote.model.steps.operations import Join, Op, Operation
from earlyvote.runtime.program import (
    REFUSE_CODES,
    SAVE,
    SAVE_ENTRY,
    Call,
    Chain,
    Constant,
    Ending,
    Merge,
    Task,
)

if TYPE_CHECKING:
    from earlyvote.compiler.embedding import Embedder

_IS_CODED = Operation(Op.REFUSE_BETWEEN, REFUSED, REFUSED)


class Slots(NamedTuple):
    """The input columns to gather: first those read as numbers, and then those read as codes."""

    numbers: list[Source]
    coded: list[tuple[Source, Coder]]
    embedded: Sequence["Embedder"] = ()
    """Text columns, each of which fills several slots after those."""


class TaskList:
    """The tasks that compute some formulas, and everything that those read.

    Attributes
    ----------
    tasks : list
    slots : Slots
    n_slots : int
        The gathered slots, and the working slots after them.
    """

    def __init__(
        self,
        trace: Trace,
        numbers: Sequence[tuple[Number, list[Ending]]],
        codes: Mapping[Code, list[Ending]],
    ) -> None:
        """Each of ``numbers`` and ``codes`` comes with what is to be done with its values."""
        wanted = [number for number, _ in numbers] + [c.number for c in codes if c.coder is None]
        joints = _needed_joints(trace.joints, wanted)
        wanted += (o for joint in joints for o in joint.operands if isinstance(o, Number))
        sources = [number.source for number in wanted]
        if any(isinstance(own, Source) and own.table in trace.term_tables for own in sources):
            raise NotFusableError  # Terms are not gathered into slots.
        self._lay_out(sources, codes)
        self.tasks: list[Task] = []
        self._results: dict[Joint, int] = {}
        self._saved: dict[int, int] = {}
        for joint in joints:
            self._add_joint(joint)
        for number, endings in numbers:
            self._add_number(number, endings)
        for code, endings in codes.items():
            self._add_code(code, endings)

    def _lay_out(self, sources: Sequence[object], codes: Iterable[Code]) -> None:
        numbers = list(dict.fromkeys(s for s in sources if isinstance(s, Source)))
        coded = {id(s.parser): (s.column, s.parser) for s in sources if isinstance(s, Parsed)}
        for code in codes:
            if code.coder is not None:
                if not isinstance(source := code.number.source, Source) or source.kind == "other":
                    raise NotFusableError
                coded[id(code.coder)] = source, code.coder
        has_text = any(isinstance(source, Labels) for source in sources)
        if has_text or any(source.kind not in (*NUMBER_KINDS, "object") for source in numbers):
            raise NotFusableError
        self._gathered = {key: slot for slot, key in enumerate([*numbers, *coded])}
        self.n_slots = len(self._gathered)
        embeddings = dict.fromkeys(s.embedding for s in sources if isinstance(s, Embedded))
        self.slots = Slots(numbers, list(coded.values()), list(map(self._add_embedder, embeddings)))

    def _add_embedder(self, embedding: Any) -> "Embedder":
        from earlyvote.compiler.embedding import Embedder  # Only models of text need its kernels.

        self._gathered[embedding] = first = self._new_slots(embedding.weights.shape[1])
        return Embedder(embedding, first)

    def _new_slots(self, count: int = 1) -> int:
        self.n_slots += count
        return self.n_slots - count

    def _slot_of(self, number: Number) -> int:
        if isinstance(source := number.source, Computed):
            return self._results[source.joint] + source.place
        if isinstance(source, Embedded):
            return self._gathered[source.embedding] + source.place
        return self._gathered[id(source.parser) if isinstance(source, Parsed) else source]

    def _add_number(self, number: Number, endings: Sequence[Ending]) -> None:
        first = [_IS_CODED] * isinstance(number.source, Parsed)
        self.tasks.append(Chain(self._slot_of(number), [*first, *number.operations], endings))

    def _add_code(self, code: Code, endings: Sequence[Ending]) -> None:
        if code.refused.any():
            endings = [Ending(REFUSE_CODES, table=code.refused.astype(float)), *endings]
        if code.coder is None:
            self._add_number(code.number, endings)
        else:
            self.tasks.append(Chain(self._gathered[id(code.coder)], [_IS_CODED], endings))

    def _add_joint(self, joint: Joint) -> None:
        if isinstance(joint.op, Join):
            operands = list(map(self._holding, joint.operands))
            self._results[joint] = slot = self._new_slots()
            self.tasks.append(Merge(joint.op, operands, slot))
            return
        first = self._new_slots(len(joint.operands))
        for slot, operand in enumerate(joint.operands, first):
            self._save(operand, slot)
        self._results[joint] = end = self._new_slots(joint.n_outputs)
        self.tasks.append(Call(joint.op, slice(first, end), slice(end, self.n_slots)))

    def _holding(self, operand: Formula | float) -> int:
        """Return a slot that holds the operand's values. Several joints may share it."""
        if isinstance(operand, Number) and not (
            operand.operations or isinstance(operand.source, Parsed)
        ):
            return self._slot_of(operand)
        if id(operand) not in self._saved:
            self._saved[id(operand)] = slot = self._new_slots()
            self._save(operand, slot)
        return self._saved[id(operand)]

    def _save(self, operand: Formula | float, slot: int) -> None:
        if isinstance(operand, Number):
            self._add_number(operand, [Ending(SAVE, slot)])
        elif isinstance(operand, Tabled):
            self._add_code(operand.code, [Ending(SAVE_ENTRY, slot, operand.by_code())])
        else:
            self.tasks.append(Constant(slot, operand))


def _needed_joints(joints: Sequence[Joint], wanted: Sequence[Number]) -> list[Joint]:
    """Return the joints that ``wanted`` read, directly or not. Every code is among ``wanted``."""
    needed = {n.source.joint for n in wanted if isinstance(n.source, Computed)}
    for joint in reversed(joints):
        if joint in needed:
            sources = (o.source for o in joint.operands if isinstance(o, Number))
            needed.update(source.joint for source in sources if isinstance(source, Computed))
    return [joint for joint in joints if joint in needed]
