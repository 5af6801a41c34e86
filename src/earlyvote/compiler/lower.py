"""Lowering a model to a plan, once for each input signature. Start reading the compiler here."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from earlyvote.compiler.cache import PlanCache
from earlyvote.compiler.engines import CPU, NUMPY, make_engine
from earlyvote.compiler.inputs import InputSpec
from earlyvote.compiler.plan import Converting, Feed, KernelPlan, PlainFeed, Plan, Scoring
from earlyvote.compiler.reference import Stepwise
from earlyvote.compiler.streams import BatchByBatch
from earlyvote.compiler.tables import TABLES
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.layouts import in_plain_layout
from earlyvote.inputs.read import OTHER, reader_for
from earlyvote.inputs.readers.arrays import GpuReader, ListReader
from earlyvote.inputs.readers.base import Converter, Reader
from earlyvote.inputs.readers.requests import RequestReader
from earlyvote.inputs.readers.streams import ArrowStreamReader
from earlyvote.model.model import Model
from earlyvote.model.scorers.trees import TreeScorer
from earlyvote.model.steps.base import split_counters
from earlyvote.runtime.errors import DeclinedError
from earlyvote.runtime.outputs import FEATURES, Output, Result
from earlyvote.runtime.runner import Runner
from earlyvote.support.aliases import RowsLike
from earlyvote.support.jit.errors import StillCompilingError

if TYPE_CHECKING:
    from earlyvote.compiler.counters import CounterProgram
    from earlyvote.compiler.fusion import Fuser


_ANY = "any names and dtypes"


class CompiledModel:
    """A model, its engine for one target, and the plans made for it so far. It is thread-safe.

    Attributes
    ----------
    by_type : dict
        The plans for those containers whose Python type is their whole signature.
    """

    def __init__(self, model: Model, target: str = CPU) -> None:
        self.model, self.target, self.inputs = model, target, InputSpec(model)
        self._fuses = target == CPU and can_fuse(model)
        self._plans = PlanCache(self.inputs.signature_bytes)
        self.by_type: dict[type, Plan] = {}
        self._signature_of = self._choose_signature()
        # Plans refer back through this. A cycle would keep the trees of a dropped model in memory.
        self._weak: CompiledModel = weakref.proxy(self)

    def _choose_signature(self) -> Callable[[Reader, Any], Hashable] | None:
        """Listing a frame's dtypes is slow, so a signature holds only what plans depend on."""
        inputs, (pipeline, counters) = self.inputs, split_counters(self.model.steps)
        if self._fuses and not inputs.has_foreign_steps and (pipeline or inputs.has_categories):
            return lambda reader, X: reader.signature(X)
        if inputs.takes_value_lists or (counters and not pipeline):
            return lambda reader, X: reader.outline(X)
        return None

    def run(self, X: RowsLike, output: Output[Result], n_jobs: int | None) -> Result:
        plan = self.by_type.get(type(X)) or self.plan_for(X)
        return plan.run(X, output, n_jobs)

    def plan_for(self, X: Any, reader: Reader | None = None) -> Plan:
        """Look up the plan for the signature of ``X``, and make it if this is the first time."""
        reader = reader or self.inputs.reader_for(X)
        if reader is TABLES or isinstance(reader, RequestReader):
            signature = reader.signature(X)
        else:
            signature = self._signature_of(reader, X) if self._signature_of else _ANY
        if (plan := self._plans.get((reader, signature))) is None:
            try:
                plan = self._lower(reader, X, is_compilable=signature is not None)
            except (DeclinedError, StillCompilingError):  # Other rows, or a later call, may do.
                return self._reference_for(reader)
            self._plans.keep((reader, signature), plan)
        if reader.by_type and (signature is _ANY or type(X) is dict):
            self.by_type[type(X)] = plan
        elif signature is _ANY and isinstance(reader, ListReader):
            self.by_type[list] = _IfListOfRows(plan, self._weak)
        return plan

    def _lower(self, reader: Reader, X: Any, is_compilable: bool) -> Plan:
        """Choose what will run. ``is_compilable`` says whether a program can read ``X``."""
        inputs, is_requests = self.inputs, isinstance(reader, RequestReader)
        scorer, (pipeline, counters) = self.model.scorer, split_counters(inputs.steps)
        if self.target == NUMPY:
            return self._reference_for(reader)
        if isinstance(reader, GpuReader) and isinstance(scorer, TreeScorer) and not inputs.steps:
            from earlyvote.runtime.trees.cuda.runner import DeviceRunner

            device = None if self.target == CPU else self.target
            return Scoring(DeviceRunner(self.model, scorer, device))

        # First, input that has to become another table before a program can read it.
        if isinstance(reader, ArrowStreamReader):
            return BatchByBatch(reader, inputs, _LookUp(self._weak))
        if isinstance(reader, Converter) or (is_requests and inputs.dicts_reach_own_code):
            return self._as_table(reader, _LookUp(self._weak))
        if pipeline and (counters or pipeline[-1].kind == "foreign"):
            return self._as_table(reader, Stepwise(inputs, pipeline, _LookUp(self._tail)))
        if self._fuses and inputs.has_foreign_steps and reader is not TABLES:
            from earlyvote.compiler.foreign import AfterForeignSteps

            plan = AfterForeignSteps(inputs, _LookUp(self._weak, TABLES), self.reference)
            return self._as_table(reader, plan)

        # Then the feed: the engine's own reading, or a program that includes the steps.
        has_program = bool(counters) or (self._fuses and is_compilable)
        if not (inputs.steps or is_requests or (has_program and inputs.has_categories)):
            return KernelPlan(PlainFeed(reader, self.runner), self.reference)
        frame = as_frame(X) if has_program and not counters else None
        if frame is not None and not frame.has_plain_layout:
            return Converting("plain layout", in_plain_layout, _LookUp(self._weak))
        feed: Feed | None = None
        if counters:
            feed = self._counters.feed(reader, X, is_compilable)
        elif has_program:
            feed = self._fuser.feed(reader, X)
        reference = self._reference_for(reader)
        return reference if feed is None else KernelPlan(feed, reference)

    def run_reference(self, X: RowsLike, output: Output[Result], n_jobs: int | None) -> Result:
        """Like `run`, but with no compiled program, so that ``output`` is given `runner` itself."""
        return self._reference_for(self.inputs.reader_for(X)).run(X, output, n_jobs)

    def features(self, X: RowsLike) -> Any:
        """Return the rows as `runner` takes them, after all the steps."""
        return self.run_reference(X, FEATURES, None)

    @cached_property
    def runner(self) -> Runner:
        """The engine and the head, for rows that have been through the steps."""
        compile_child = partial(CompiledModel, target=self.target)
        return Runner(self.model, make_engine(self.model.scorer, self.target, compile_child))

    @cached_property
    def reference(self) -> Plan:
        """The reference route, for tables."""
        steps, scoring = self.inputs.steps, Scoring(self.runner)
        return Stepwise(self.inputs, steps, scoring) if steps else scoring

    def _reference_for(self, reader: Reader) -> Plan:
        if reader is TABLES:
            from earlyvote.compiler.foreign import finish_steps

            finish = partial(finish_steps, self.inputs.steps)
            return Converting("the remaining steps", finish, Scoring(self.runner))
        return self._as_table(reader, self.reference)

    def _as_table(self, reader: Reader, then: Plan) -> Plan:
        """Put whatever makes a table of the reader's container in front of a plan for tables."""
        inputs = self.inputs
        if isinstance(reader, Converter):
            return Converting(reader.name, reader.convert, then)
        if not isinstance(reader, RequestReader):
            return then
        if reader.by_name and inputs.dicts_reach_own_code:
            from earlyvote.compiler.dicts import DictPlan  # Like those below, it is seldom needed.

            return DictPlan(inputs, then, self.reference, self.runner)
        return Converting("one table", lambda X: inputs.tabulate(reader.requests(X)), then)

    @cached_property
    def _tail(self) -> "CompiledModel":
        """The model after its pipeline, on the same engine."""
        counters = split_counters(self.model.steps)[1]
        tail = CompiledModel(replace(self.model, steps=counters, originals=()), self.target)
        tail.runner = self.runner
        return tail

    @cached_property
    def _fuser(self) -> "Fuser":
        from earlyvote.compiler.fusion import Fuser

        return Fuser(self.inputs)

    @cached_property
    def _counters(self) -> "CounterProgram":
        from earlyvote.compiler.counters import CounterProgram

        return CounterProgram(self.runner)


class _LookUp(Plan):
    """Defers the choice of a plan until an earlier plan has produced its table."""

    def __init__(self, compiled: CompiledModel, reader: Reader | None = None) -> None:
        self._compiled, self._reader = compiled, reader

    def run(self, X: Any, output: Output[Result], n_jobs: int | None) -> Result:
        reader = self._reader or reader_for(X)
        if isinstance(reader, RequestReader):  # Here a dict is a table, meant for the user's code.
            reader = OTHER
        plan: Plan = self._compiled.plan_for(X, reader)
        return plan.run(X, output, n_jobs)

    def __str__(self) -> str:
        return "the plan for that table"


class _IfListOfRows(Plan):
    """Spares a list of rows the look-up of its plan. A list may also hold dicts, or texts."""

    def __init__(self, plan: Plan, compiled: CompiledModel) -> None:
        self._plan, self._compiled = plan, compiled

    def run(self, X: Any, output: Output[Result], n_jobs: int | None) -> Result:
        plan: Plan = self._plan if X and type(X[0]) is list else self._compiled.plan_for(X)
        return plan.run(X, output, n_jobs)

    def __str__(self) -> str:
        return str(self._plan)


def can_fuse(model: Model) -> bool:
    """Whether the model's converted steps can be compiled into one program before its scorer."""
    scorer = model.scorer
    # Fusing renumbers the columns, which linear leaves read too.
    is_plain = isinstance(scorer, TreeScorer) and not scorer.trees.has_slopes
    return (is_plain or scorer.kind == "linear") and not split_counters(model.steps)[1]


def sort_steps(model: Model) -> dict[str, list[str]]:
    """Name the kinds of step in a model that are "compiled", and those that are "uncompiled"."""
    names: dict[str, dict[str, None]] = {"compiled": {}, "uncompiled": {}}
    for part in model.walk():
        for step in (inner for outer in split_counters(part.steps)[0] for inner in outer.parts()):
            is_compiled = can_fuse(part) and step.kind != "foreign"
            names["compiled" if is_compiled else "uncompiled"][step.schema.owner] = None
    return {how: list(found) for how, found in names.items()}
