"""Finding, from its bytecode, the methods and fields that a library's class uses to predict.

With these, we can refuse a subclass's override or a later release's new field, without keeping a
list of everything that might be overridden or added.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType

_ENTRIES = "predict", "predict_proba", "decision_function", "score_samples"
_SETTINGS = {"get_params", "get_xgb_params", "get_metadata_routing", "_get_metadata_request"}
"""Methods that a subclass overrides to declare its own parameters. They change no prediction."""
_COPIES = {("imblearn", "decision_function")}
"""Harmless overrides that copy their base's code, by package. imbalanced-learn 0.13 has one."""
_MARK = "_earlyvote_keeps_own_code"
_READS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_CONST"}
"""Instructions that read an attribute. LOAD_CONST finds ``getattr(self, "name")``."""


def predicts_like(model: object, base: type) -> bool:
    """Whether ``model`` is an instance of ``base`` that overrides none of its prediction code."""
    return isinstance(model, base) and not overrides_of(model, base)


def overrides_of(model: object, base: type, entries: tuple[str, ...] = _ENTRIES) -> frozenset[str]:
    """Return the prediction methods of ``base`` that the model or its class overrides."""
    kind: type = type(model)
    methods, overridden = _watched_methods(base, kind, entries)
    return overridden | methods.intersection(vars(model))


def refuse_own_code(
    owner: object, part: object, package: str, entries: tuple[str, ...] = _ENTRIES
) -> None:
    """Raise `TypeError` if a ``part`` of ``owner`` runs code from outside ``package``."""
    base = next((kind for kind in type(part).__mro__ if package_of(kind) == package), None)
    if base is None or (overrides := overrides_of(part, base, entries)):
        what = "class" if base is None else " and ".join(sorted(overrides))
        raise TypeError(
            f"The {type(part).__name__} inside this {type(owner).__name__} has its own prediction "
            f"code, which cannot be reproduced: its own {what}. Pass the library's plain model."
        )


def is_patched(transformer: object) -> bool:
    """Whether a transform method was replaced on this instance, or on a transformer inside it."""
    kind: type = type(transformer)
    fields = getattr(transformer, "__dict__", {})
    methods, _ = _watched_methods(kind, kind, ("transform",))
    helpers = (part for part in fields.values() if hasattr(type(part), "transform"))
    return not methods.isdisjoint(fields) or any(
        package_of(type(part)) == "sklearn" and is_patched(part) for part in helpers
    )


@functools.lru_cache(1024)  # It is called for every member of an ensemble.
def _watched_methods(
    base: type, kind: type, entries: tuple[str, ...]
) -> tuple[frozenset[str], frozenset[str]]:
    """Return the methods that ``base`` uses to predict, and those that ``kind`` overrides."""
    public = {"predict", "predict_proba", *(name for name in entries if _sources(base, name))}
    methods = public | {name for name in names_used(base, entries) if _is_method(base, name)}
    owners = {name: _owner(kind, name) or base for name in methods}
    overridden = (
        name
        for name, owner in owners.items()
        if owner not in base.__mro__ and (package_of(owner), name) not in _COPIES
        # The library's own subclasses may override private methods. Importers handle those.
        if name in public or package_of(owner) != package_of(base)
    )
    # Include all entries: a wrapper may delegate one that its class lacks, and an instance can
    # still replace it.
    return frozenset(methods).union(entries), frozenset(overridden)


def keep_own_code(transformer: object, cause: str) -> None:
    """Mark our copy of a transformer so that it is never converted. The mark survives saving."""
    vars(transformer)[_MARK] = cause


def cause_of_keeping(transformer: object) -> str:
    """Return the cause given to `keep_own_code`, or nothing."""
    cause = getattr(transformer, "__dict__", {}).get(_MARK)
    return cause if isinstance(cause, str) else ""


def keeps_own_code(transformer: object) -> bool:
    return _MARK in getattr(transformer, "__dict__", ()) or is_patched(transformer)


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def names_used(kind: type, entries: tuple[str, ...] = (*_ENTRIES, "transform")) -> set[str]:
    """Return the attributes of ``self`` that these methods use, directly or indirectly."""
    used: set[str] = set()
    waiting = list(entries)
    while waiting:
        for code in _sources(kind, waiting.pop()):
            found = _names_on_self(code) - used - _SETTINGS
            used |= found
            waiting += found
    return {name for name in used if not name.startswith("__")}


def _owner(kind: type, name: str) -> type | None:
    return next((own for own in kind.__mro__ if name in vars(own)), None)


def _is_method(kind: type, name: str) -> bool:
    """A property counts as a field, since an importer reads it just as the library does."""
    found = inspect.getattr_static(kind, name, None)
    return not isinstance(found, property) and bool(_sources(kind, name))


def _sources(kind: type, name: str) -> list[CodeType]:
    """Return the code of a method or property from every base class, as one may call ``super``."""
    found = (vars(own)[name] for own in kind.__mro__ if name in vars(own))
    return [code for attribute in found for code in _codes_in(attribute)]


def _codes_in(attribute: object) -> Iterator[CodeType]:
    if inspect.isfunction(attribute):
        yield attribute.__code__
    for wrapped in ("__wrapped__", "fget"):
        if (inner := getattr(attribute, wrapped, None)) is not None:
            yield from _codes_in(inner)


@functools.lru_cache(4096)
def _names_on_self(code: CodeType) -> frozenset[str]:
    names = set()
    instructions = (own for own in dis.get_instructions(code) if own.opname != "EXTENDED_ARG")
    for first, second in itertools.pairwise(instructions):
        # From Python 3.13, one instruction may load two variables.
        loaded = first.argval[-1:] if isinstance(first.argval, tuple) else (first.argval,)
        if second.opname in _READS and isinstance(second.argval, str) and loaded == ("self",):
            names.add(second.argval)
    nested = (_names_on_self(own) for own in code.co_consts if isinstance(own, CodeType))
    return frozenset(names.union(*nested))
