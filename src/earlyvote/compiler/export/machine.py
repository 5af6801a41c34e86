"""LLVM's code generator for a processor."""

import llvmlite.binding as llvm

from earlyvote.compiler.export.targets import Processor


def target_machine(processor: Processor) -> llvm.TargetMachine:
    """Return a machine that emits position-independent code."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.cpu or "", processor.features, opt=3, reloc="pic", codemodel="small"
    )


def compile_assembly(text: str, processor: Processor) -> bytes:
    """Turn LLVM's textual IR into an object file."""
    machine, module = target_machine(processor), llvm.parse_assembly(text)
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    return bytes(machine.emit_object(module))
