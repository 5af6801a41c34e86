"""Choosing the engine for a scorer and a target."""

from collections.abc import Callable
from typing import Any

from earlyvote.model.model import Model, Scorer
from earlyvote.runtime.engine import Engine
from earlyvote.runtime.outputs import Compiled
from earlyvote.runtime.trees.engine import TreeEngine
from earlyvote.runtime.trees.kernels.plain import plain_alone

CPU, NUMPY = "cpu", "numpy"
"""Targets: the compiled kernels, or NumPy alone. Any other target names a GPU, as "cuda:1" does."""


def make_engine(scorer: Scorer, target: str, compile_child: Callable[[Model], Compiled]) -> Engine:
    """Each engine is imported on first use, so a model loads only the kernels that it needs."""
    own: Any = scorer  # Its kind tells its class, which is not imported until it is needed.
    match scorer.kind:
        case "trees" if target == CPU:
            return TreeEngine(own)
        case "trees" if target == NUMPY:
            return TreeEngine(own, plain_alone)
        case "trees":
            from earlyvote.runtime.trees.cuda.runner import gpu_engine

            return gpu_engine(own, target)
        case "linear":
            from earlyvote.runtime.linear import LinearEngine

            return LinearEngine(own, has_kernels=target != NUMPY)
        case "networks":
            from earlyvote.runtime.members.networks import NetworkEngine, NumpyNetworkEngine

            return (NumpyNetworkEngine if target == NUMPY else NetworkEngine)(own)
        case "neighbours":
            from earlyvote.runtime.neighbours.engine import NeighbourEngine, NumpyNeighbourEngine

            return (NumpyNeighbourEngine if target == NUMPY else NeighbourEngine)(own)
        case "combination":
            from earlyvote.runtime.ensembles import CombinationEngine

            return CombinationEngine(own, list(map(compile_child, scorer.children)))
        case "side_by_side":
            from earlyvote.runtime.ensembles import SideBySideEngine

            return SideBySideEngine(own, list(map(compile_child, scorer.children)))
        case "torch":
            from earlyvote.runtime.members.torch_engine import TorchEngine

            return TorchEngine(own)
        case "members":
            from earlyvote.runtime.members.engine import MembersEngine

            return MembersEngine(own)
        case "staged":
            from earlyvote.compiler.cascades import cascade_engine

            return cascade_engine(own, compile_child)
    raise TypeError(f"No engine runs a scorer of the kind {scorer.kind!r}.")
