"""The phases of an export, in order."""

import tempfile
from pathlib import Path

from earlyvote.compiler.export.explanations import explainer_for
from earlyvote.compiler.export.folder import check_name, replacing_folder, write_files
from earlyvote.compiler.export.linking import find_linker
from earlyvote.compiler.export.lower import build_library, lower_model
from earlyvote.compiler.export.package.library import Library
from earlyvote.compiler.export.targets import check_target, host_target, library_file
from earlyvote.compiler.lower import CompiledModel
from earlyvote.exporting.verify import verify_library
from earlyvote.model.rules.stop_rule import StopRule
from earlyvote.support.aliases import PathLike
from earlyvote.support.jit.background import waiting_for_kernels


@waiting_for_kernels()
def export_model(
    compiled: CompiledModel, rule: StopRule, folder: PathLike, target: str | None, explain: bool
) -> None:
    name, place = check_name(Path(folder).absolute()), Path(folder).resolve()
    target, host = check_target(target), host_target()
    find_linker(target)  # Fail before the slow part.
    explainer = explainer_for(compiled, rule) if explain else None
    with replacing_folder(place) as draft, tempfile.TemporaryDirectory() as spare:
        lowered = lower_model(compiled.model, rule, explainer)
        library = draft / library_file(name, target)
        build_library(lowered, name, target, library)
        write_files(draft, name, target, lowered.description)
        if target != host:  # This machine cannot run it, so build the same model for the host.
            library = Path(spare, library_file(name, host))
            build_library(lowered, name, host, library)
        with Library(str(draft), str(library)) as loaded:
            verify_library(loaded, compiled, rule, explainer)
