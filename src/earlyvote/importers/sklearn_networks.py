"""scikit-learn's multi-layer perceptrons, stacked for one kernel."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from earlyvote.importers.sklearn_trees import class_places, read_columns
from earlyvote.importers.wrappers import bare, predicts_like
from earlyvote.members.ensemble import MemberEnsemble
from earlyvote.members.networks import NO_SUCH_CLASS, NetworkEngine, Networks

_MAX_WEIGHTS = 60_000  # Past this a member's own matrix products are as quick, and dominate.


def stack_networks(panel: MemberEnsemble) -> NetworkEngine | None:
    """Give None unless all members are small networks of one shape, each maybe after a scaler."""
    scalers, nets = zip(*(_split(member.model) for member in panel.members), strict=True)
    if not all(map(_is_simple, nets)) or len(set(map(_shape, nets))) > 1:
        return None
    fronts = [net if scaler is None else scaler for scaler, net in zip(scalers, nets, strict=True)]
    own_columns = [read_columns(front, allow_nan=False) for front in fronts]
    if not panel.bagged and len({(c.count, c.names) for c in own_columns}) > 1:
        return None
    columns, n_inputs = (
        replace(panel.columns or own_columns[0], allow_nan=False),
        own_columns[0].count,
    )

    stacks = []
    for member, net in zip(panel.members, nets, strict=True):
        places = class_places(member, panel)
        # Ties between logits go to a member's own first class, so the two orders must agree.
        if places is None or not (panel.soft or (np.diff(places) > 0).all()):
            return None
        *hidden, last = map(np.vstack, zip(net.intercepts_, net.coefs_, strict=True))
        logits = np.zeros((len(last), len(panel.labels)), last.dtype)
        logits[0] = NO_SUCH_CLASS
        # Two classes have one output, which is the second's logit against zero for the first.
        logits[:, places] = last if last.shape[1] > 1 else np.hstack([0 * last, last])
        stacks.append([*hidden, logits])
    layers = tuple(map(np.stack, zip(*stacks, strict=True)))
    if not all(np.isfinite(layer).all() for layer in layers):
        return None

    features = [np.arange(n_inputs) if m.features is None else m.features for m in panel.members]
    means, scales = np.empty((2, 0))
    if any(scaler is not None for scaler in scalers):
        means, scales = np.stack([_scaling(scaler, n_inputs) for scaler in scalers], axis=1)
    networks = Networks(
        np.stack(features), means, scales, layers, nets[0].activation, panel.soft, panel.bagged
    )
    return NetworkEngine(networks, columns)


def _split(model: Any) -> tuple[Any, Any]:
    model = bare(model)
    if type(model) is Pipeline and len(model) == 2 and type(model[0]) is StandardScaler:
        return model[0], model[1]
    return None, model


def _is_simple(net: Any) -> bool:
    return (
        predicts_like(net, MLPClassifier)
        and len(net.classes_) > 1
        and (net.n_outputs_ == 1 or net.out_activation_ == "softmax")
        and sum(weights.size for weights in net.coefs_) <= _MAX_WEIGHTS
    )


def _shape(net: Any) -> tuple[Any, ...]:
    return net.activation, net.coefs_[0].dtype, *(len(weights) for weights in net.coefs_)


def _scaling(scaler: Any, n_inputs: int) -> NDArray[np.float64]:
    means = scaler.mean_ if scaler is not None and scaler.with_mean else np.zeros(n_inputs)
    scales = scaler.scale_ if scaler is not None and scaler.with_std else np.ones(n_inputs)
    return np.array([means, scales], np.float64)
