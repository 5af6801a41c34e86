"""The child process that turns kernels into routines. `routines` describes their interface.

It relies on Numba's calling convention, which is private. If that changes, this process fails, or
the library fails its comparison with the predictor.
"""

import importlib
import itertools
import pickle
import re
import sys
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from earlyvote.compiler.export.machine import target_machine
from earlyvote.compiler.export.routines import N_ROWS, Routine
from earlyvote.compiler.export.targets import Processor
from earlyvote.support.jit.internals import target_processor

_WORD = ir.IntType(64)
_PROCESSOR_ATTRIBUTE = re.compile(r'"(target-cpu|target-features|tune-cpu|probe-stack)"="[^"]*"')


def emit_routine(routine: Routine, symbol: str, processor: Processor) -> bytes:
    """Return an object file whose only global symbol is the routine."""
    kernel = getattr(importlib.import_module(routine.module), routine.name)
    kernel.compile(routine.signature)
    compiled = kernel.overloads[routine.signature]
    whole = llvm.parse_assembly(str(_wrapper(compiled, symbol)))
    whole.link_in(compiled.library._get_module_for_linking(), preserve=True)
    whole = llvm.parse_assembly(_PROCESSOR_ATTRIBUTE.sub("", str(whole)))
    for value in itertools.chain(whole.functions, whole.global_variables):
        if not value.is_declaration and value.name != symbol and not value.name.startswith("llvm."):
            value.linkage = "internal"

    if processor.cpu is None:
        own = target_processor(compiled.target_context)
        assert own is not None
        processor = processor._replace(cpu=own.name, features=own.features)
    machine = target_machine(processor)
    whole.triple, whole.data_layout = processor.triple, str(machine.target_data)
    _drop_unused(whole, machine)
    return bytes(machine.emit_object(whole))


def _drop_unused(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Remove the kernel's wrapper for Python. Numba has optimised the kernel itself already."""
    if hasattr(
        passes := llvm.create_new_module_pass_manager(), "add_global_dead_code_eliminate_pass"
    ):
        passes.add_global_dead_code_eliminate_pass()
        passes.run(
            module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0))
        )
    else:  # Before llvmlite 0.45.
        (passes := llvm.create_module_pass_manager()).add_global_dce_pass()
        passes.run(module)


def _wrapper(compiled: Any, symbol: str) -> ir.Module:
    """Return a module with the routine, which reads its words and calls the kernel."""
    context, signature = compiled.target_context, compiled.signature
    module = context.create_module(symbol)
    function = ir.Function(module, ir.FunctionType(_WORD, [_WORD.as_pointer(), _WORD]), symbol)
    builder, (first_word, n_rows) = ir.IRBuilder(function.append_basic_block()), function.args
    words = (builder.load(builder.gep(first_word, [_WORD(index)])) for index in itertools.count())
    arguments = [_read(context, builder, kind, words, n_rows) for kind in signature.args]
    callee = context.declare_function(module, compiled.fndesc)
    kind = signature.return_type
    _, result = context.call_conv.call_function(builder, callee, kind, signature.args, arguments)
    builder.ret(
        _WORD(0) if kind == types.none else context.cast(builder, result, kind, types.int64)
    )
    return module


def _read(
    context: Any, builder: ir.IRBuilder, kind: Any, words: Iterator[ir.Value], n_rows: ir.Value
) -> ir.Value:
    """Build one argument of Numba's type ``kind`` from the next words."""

    def count() -> ir.Value:
        word = next(words)
        return builder.select(builder.icmp_signed("==", word, _WORD(N_ROWS)), n_rows, word)

    if isinstance(kind, types.BaseTuple):
        items = [_read(context, builder, item, words, n_rows) for item in kind]
        return context.make_tuple(builder, kind, items)
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder)
        data = builder.inttoptr(next(words), array.data.type)
        shape = [count() for _ in range(kind.ndim)]
        item_size = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
        strides = [*itertools.accumulate(shape[:0:-1], builder.mul, initial=item_size)][::-1]
        populate_array(array, data, shape, strides, item_size, meminfo=None)
        return array._getvalue()
    if isinstance(kind, types.Float):
        number = builder.bitcast(next(words), ir.DoubleType())
        return context.cast(builder, number, types.float64, kind)
    if isinstance(kind, types.Boolean):
        return builder.trunc(next(words), ir.IntType(1))
    if kind == types.none:
        return cgutils.get_null_value(context.get_value_type(kind))
    return context.cast(builder, count(), types.int64, kind)


def _main() -> None:
    processor, routines, folder = pickle.load(sys.stdin.buffer)
    numba.njit(lambda: None).targetctx.refresh()  # A cached kernel would not load the casts.
    for routine, symbol in routines:
        (folder / f"{symbol}.o").write_bytes(emit_routine(routine, symbol, processor))


if __name__ == "__main__":
    _main()
