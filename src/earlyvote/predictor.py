"""The predictor that `accelerate` returns."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earlyvote.compiler.lower import CompiledModel, sort_steps
from earlyvote.inputs.containers import is_on_gpu
from earlyvote.model.model import Model
from earlyvote.model.provenance import NOT_CONVERTED, Provenance
from earlyvote.model.rules.rule import Rule, rule_to_record
from earlyvote.runtime import outputs
from earlyvote.runtime.ranking import TopK, check_ranking
from earlyvote.runtime.runner import Decision
from earlyvote.storage.files import write_file
from earlyvote.storage.records import read_parts, read_pickled_parts, read_provenance, write_parts
from earlyvote.support.aliases import PathLike, Record, RowsLike, Seed
from earlyvote.support.methods import only_if
from earlyvote.support.pickling import public, versioned
from earlyvote.support.threads import check_n_jobs

if TYPE_CHECKING:
    from sklearn.utils import Tags

    from earlyvote.calibration.audit import Audit
    from earlyvote.compiler.explainer import Explainer
    from earlyvote.model.cascade.columns import Fetch
    from earlyvote.model.explanation import Explanation
    from earlyvote.model.scorers.cascade import Cascade

NO_SCORE = (
    "{} needs a model with one score for each row: a binary classifier, a regressor with one "
    "output, a ranker or an IsolationForest. This one has several."
)
_ON_HOST = None, "cpu"
_HOST_ONLY = "takes rows on the host. Copy them, with X.cpu() or X.get()."


@public
class Predictor:
    """A fitted model on fast kernels, with early exit. `accelerate` and `load` make one.

    Its methods take what the original's take, and may be called from several threads at once. If
    the original was fitted on named columns, a dict is one row, and a list of dicts is many. A
    tree model runs on the GPU that holds the rows, or on the one that ``device="cuda"`` names.

    Parameters
    ----------
    model, rule, provenance
        Its parts, which are not public. Call `accelerate`, and not this constructor.
    n_jobs : int, optional
        The number of threads, as in scikit-learn. It may be changed, as an attribute.
    """

    def __init__(
        self,
        model: Model | None = None,
        rule: Rule | None = None,
        n_jobs: int | None = None,
        provenance: Provenance = NOT_CONVERTED,
    ) -> None:
        if not (isinstance(model, Model) and isinstance(rule, Rule)):
            raise TypeError("A Predictor is made by earlyvote.accelerate(model).")
        if rule.n_members != model.scorer.n_members:  # Kernels do not check the rule's indices.
            raise ValueError("The predictor is damaged: its rule does not fit its members.")
        self._model, self._rule, self.n_jobs = model, rule, n_jobs
        self._provenance = provenance
        self._compiled, self._on_gpu = CompiledModel(model), dict[str, CompiledModel]()
        self._by_type = self._compiled.by_type  # One call fewer matters to a single row.
        self._outputs: dict[str, outputs.Output[NDArray[Any]]] = {
            method: outputs.response(model, method) for method in model.methods
        }
        self._outputs["predict"] = outputs.predictions(model, rule.boundary)

    @property
    def rule_(self) -> Rule:
        """When a row stops. Print it to read the promise."""
        return self._rule

    @property
    def classes_(self) -> NDArray[Any]:
        """A classifier's labels, of shape (n_classes,). With several outputs, a list of such."""
        if (labels := self._model.head.labels) is None:
            raise AttributeError(f"A {self._model.head.task} has no classes_.")
        return labels  # type: ignore[return-value]

    @cached_property  # These two can be set, as SHAP does with its copy of a model.
    def n_features_in_(self) -> int:
        """The number of columns that the model was fitted on, where it takes a table."""
        if not (columns := self._model.columns):
            raise AttributeError("This model does not say how many columns it takes.")
        return len(columns)

    @cached_property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """The names of those columns, of shape (n_features_in_,), where the model knows them."""
        if not (columns := self._model.columns) or columns[0].name is None:
            raise AttributeError("This model was not fitted on named columns.")
        return np.array([column.name for column in columns], object)

    def predict(
        self,
        X: RowsLike,
        *,
        device: str | None = None,
        base_margin: ArrayLike | None = None,
        fetch: "Fetch | None" = None,
    ) -> NDArray[Any]:
        """Return each row's label, asking only as many members as the rule needs, or its number.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            As for the original.
        device : {"cpu", "cuda", "cuda:1", ...}, optional
            Where trees run. By default, where the rows are.
        base_margin : array of shape (n_rows,) or (n_rows, n_margins), optional
            For boosted trees: an offset to each row's margin, such as the logarithm of its
            exposure. It replaces XGBoost's intercept, and is added to any other library's margin.
            Every member is then asked.
        fetch : callable, optional
            For a predictor with ``costly_columns``, which ``X`` then need not hold. It gets an
            array of ascending positions in ``X``, and returns those columns for those rows, in any
            form that ``X`` may take. It is called once at most, and never for no rows.

        Returns
        -------
        ndarray of shape (n_rows,), or as the original's for several outputs
        """
        if device is None and base_margin is None and fetch is None:
            plan = self._by_type.get(type(X), self._compiled)
            return plan.run(X, self._outputs["predict"], self.n_jobs)
        return self._respond("predict", X, device, base_margin, fetch)

    def _respond(
        self,
        method: str,
        X: RowsLike,
        device: str | None,
        base_margin: ArrayLike | None = None,
        fetch: "Fetch | None" = None,
    ) -> NDArray[Any]:
        """Return what the original's method of this name returns."""
        output = self._outputs[method]
        if base_margin is not None:
            if device not in _ON_HOST or is_on_gpu(X):
                raise ValueError(f"base_margin is not supported on a GPU, so it {_HOST_ONLY}")
            output = outputs.offset_response(method, base_margin)
        return self._compiled_for(device, X).run(self._with_fetch(X, fetch), output, self.n_jobs)

    @property
    def _cascade(self) -> "Cascade[Any] | None":
        """The scorer, if it is a cascade. Other predictors start without importing that class."""
        scorer = self._model.scorer
        return cast("Cascade[Any]", scorer) if scorer.kind == "staged" else None

    def _with_fetch(self, X: RowsLike, fetch: "Fetch | None") -> Any:
        if fetch is None:
            return X
        scorer = self._cascade
        if not (scorer and scorer.layout.costly):
            raise ValueError(
                "fetch is for a predictor that accelerate was given costly_columns for."
            )
        if not callable(fetch):
            raise TypeError(
                f"fetch must be a function of row positions; got a {type(fetch).__name__}."
            )
        return scorer.layout.read_cheap(X, fetch)

    def _compiled_for(self, device: str | None, X: RowsLike) -> CompiledModel:
        has_trees = self._model.scorer.kind == "trees"
        if device == "cpu" and has_trees and is_on_gpu(X):
            raise ValueError(f'device="cpu" {_HOST_ONLY}')
        if device is None or device == "cpu":
            return self._compiled
        if not has_trees:
            raise ValueError(
                "device is for forests and boosted trees. PyTorch members run where their "
                "weights are, and other members on the CPU."
            )
        if not (isinstance(device, str) and device.startswith("cuda")):
            raise ValueError(
                f'device must be "cpu", "cuda" or one GPU, such as "cuda:1"; got {device!r}.'
            )
        if device not in self._on_gpu:
            self._on_gpu[device] = CompiledModel(self._model, device)
        return self._on_gpu[device]

    def decide(
        self, X: RowsLike, *, device: str | None = None, fetch: "Fetch | None" = None
    ) -> Decision:
        """Return the labels of `predict`, with the members asked and their votes.

        Only a vote for one class can exit early. For a regressor, several outputs or
        one-versus-rest, this raises an error.

        Parameters
        ----------
        X : array, list of rows, data frame or sparse matrix
            As for the original.
        device : {"cpu", "cuda", "cuda:1", ...}, optional
            Where trees run. By default, where the rows are.
        fetch : callable, optional
            As for `predict`.

        Returns
        -------
        Decision
        """
        if not self._model.gives_one_class:
            raise TypeError(
                f"decide reports a vote for one class, and this {self._model.head.task} has no "
                "such vote: every member is asked. Use predict."
            )
        compiled, output = self._compiled_for(device, X), outputs.votes(self._rule.boundary)
        return compiled.run(self._with_fetch(X, fetch), output, self.n_jobs)

    @only_if(
        lambda self: "predict_proba" in self._model.methods,
        "This model has no {}. With bands, decision_function gives the score.",
    )
    def predict_proba(
        self,
        X: RowsLike,
        *,
        device: str | None = None,
        base_margin: ArrayLike | None = None,
        fetch: "Fetch | None" = None,
    ) -> NDArray[np.float64]:
        """Return a classifier's probabilities, from every member.

        Parameters
        ----------
        X, device, base_margin, fetch
            As for `predict`, but every row is fetched.

        Returns
        -------
        ndarray of shape (n_rows, n_classes), or for several outputs a list of such
        """
        if device is None and base_margin is None and fetch is None:
            plan = self._by_type.get(type(X), self._compiled)
            return plan.run(X, self._outputs["predict_proba"], self.n_jobs)
        return self._respond("predict_proba", X, device, base_margin, fetch)

    @only_if(lambda self: "decision_function" in self._model.methods)
    def decision_function(
        self,
        X: RowsLike,
        *,
        device: str | None = None,
        base_margin: ArrayLike | None = None,
        fetch: "Fetch | None" = None,
    ) -> NDArray[np.float64]:
        """Return the original's ``decision_function``, from every member. Only if it has one.

        Parameters
        ----------
        X, device, base_margin, fetch
            As for `predict`, but every row is fetched.

        Returns
        -------
        ndarray of shape (n_rows,), or for over two classes (n_rows, n_classes)
        """
        return self._respond("decision_function", X, device, base_margin, fetch)

    @only_if(lambda self: "score_samples" in self._model.methods)
    def score_samples(self, X: RowsLike, *, device: str | None = None) -> NDArray[np.float64]:
        """Return an IsolationForest's ``score_samples``. The lower, the stranger the row.

        Parameters
        ----------
        X, device
            As for `predict`.

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return self._respond("score_samples", X, device)

    @only_if(lambda self: self._model.head.has_score, NO_SCORE)
    def top_k(
        self,
        X: RowsLike,
        k: float | None = None,
        groups: ArrayLike | None = None,
        *,
        largest: bool | None = None,
    ) -> TopK:
        """Find the rows with the best scores, and stop asking about those that fall behind.

        The score is a binary classifier's probability of ``classes_[1]``, a regressor's or a
        ranker's ``predict``, or an IsolationForest's ``decision_function``. The result is the
        original's, unless `accelerate` calibrated just this search.

        Parameters
        ----------
        X : rows
            As for `predict`.
        k : int or float, optional
            How many rows to find in each group or, if below 1, what share of it. By default, the
            ``top_k`` that `accelerate` was given, or else 10.
        groups : array of shape (n_rows,), optional
            Each row's group, such as its query. By default, all rows are one group.
        largest : bool, optional
            False finds the lowest scores, such as the strangest rows. By default, that of
            `accelerate`.

        Returns
        -------
        TopK
        """
        if is_on_gpu(X):
            raise ValueError(f"top_k {_HOST_ONLY}")
        rule = self._rule
        k = (rule.top_k or 10) if k is None else k
        wanted = check_ranking("k", k, rule.largest if largest is None else largest)
        return self._compiled.run(X, outputs.best_rows(groups, wanted, rule.ranking), self.n_jobs)

    def explain(self, X: RowsLike, background: RowsLike | None = None) -> "Explanation":
        """Return a tree model's exact SHAP values, for each of the columns that it was fitted on.

        They explain a boosted model's margin, before any link; a forest's number or probability;
        and an IsolationForest's mean depth. For two classes, that is the score of ``classes_[1]``.
        Every tree counts, whatever the rule. Other kinds of model raise a TypeError.

        Parameters
        ----------
        X : rows
            As for `predict`.
        background : rows, optional
            With these, the values are interventional: an absent feature takes its value from each
            background row in turn. Without, they are path-dependent, as the libraries' own are.

        Returns
        -------
        Explanation

        Examples
        --------
        >>> import earlyvote
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> tree = DecisionTreeRegressor().fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 2, 6, 8])
        >>> why = earlyvote.accelerate(tree).explain([[1, 0]])
        >>> why.base_values, why.values.round(9)
        (array([4.]), array([[ 3., -1.]]))
        >>> why.top(1).names
        array([['x0']], dtype=object)
        """
        return self._explainer.explain(X, background, self.n_jobs)

    @cached_property
    def _explainer(self) -> "Explainer":
        from earlyvote.compiler.explainer import Explainer  # Most models are never explained.

        return Explainer(self._compiled, self._rule.boundary)

    def audit(
        self,
        X: RowsLike,
        max_rows: int | None = 10_000,
        random_state: Seed = 0,
        *,
        original: object = None,
        groups: ArrayLike | None = None,
        fetch: "Fetch | None" = None,
    ) -> "Audit":
        """Compare the labels with the full model's, or the original's. It needs no true labels.

        Parameters
        ----------
        X : rows
            As for `predict`.
        max_rows : int or None, default=10_000
            From more rows than this, a random sample is taken.
        random_state : int, NumPy generator or None, default=0
            Seeds that sample.
        original : estimator, Booster, path or list, optional
            What `accelerate` was given. Its own code then gives the labels to compare with, which
            also checks our reading of the model and the rows. A path needs its library installed.
        groups : array of shape (n_rows,), optional
            As for `top_k`. A predictor that was given ``top_k`` is audited on that, with all rows.
        fetch : callable, optional
            As for `predict`. Every row that is audited is fetched.

        Returns
        -------
        Audit
            With ``disagreement``, its 95% ``interval``, ``n_rows``, and the same ``by_class``.
            With an original, ``misread_rows`` are the differences that no rule allows.
        """
        from earlyvote.calibration.audit_sample import audit_sample  # SciPy is slow to import.

        if self._model.scorer.kind == "trees" and is_on_gpu(X):
            raise ValueError(f"audit {_HOST_ONLY}")
        cheap = None if fetch is None else self._with_fetch(X, fetch)
        sample, n_jobs = (max_rows, random_state), check_n_jobs(self.n_jobs)
        return audit_sample(self._compiled, self._rule, X, cheap, *sample, original, groups, n_jobs)

    def save(self, path: PathLike, *, allow_skops: bool = False) -> None:
        """Write one file for `earlyvote.load`. A failure leaves any earlier file whole.

        Parameters
        ----------
        path : str or path
            By custom it ends in ``.ev``.
        allow_skops : bool, default=False
            Whether scikit-learn parts that have no plain form may go through skops.
        """
        build = partial(read_predictor, n_jobs=None, allow_skops=allow_skops)
        write_file(path, write_predictor(self, allow_skops), build)

    def export(self, folder: PathLike, *, target: str | None = None, explain: bool = False) -> None:
        """Write a shared library, its C header and a Python package, which need no earlyvote.

        The library holds the pipeline, the trees and the stopping rule. It is compared with this
        predictor before the folder appears. A model that it cannot reproduce raises `ValueError`.

        Parameters
        ----------
        folder : str or path
            Its name is the package's, and the prefix of every C symbol. If it exists, it must be
            empty or hold an earlier export, which is replaced.
        target : {"x86_64-linux", "aarch64-linux", "x86_64-windows"}, optional
            The system that the library is for. By default, this one.
        explain : bool, default=False
            Whether the library also gives the path-dependent SHAP values of `explain`. That adds
            about 100 bytes for each split.
        """
        from earlyvote.exporting.export import export_model  # Other programs start without it.

        export_model(self._compiled, self._rule.boundary, folder, target, explain)

    def __sklearn_tags__(self) -> "Tags":
        """scikit-learn's scorers and displays ask this, to learn what kind of model it is."""
        from sklearn.utils import ClassifierTags, RegressorTags, Tags, TargetTags

        task = self._model.head.task
        return Tags(
            None if task == "ranker" else task.replace(" ", "_"),
            TargetTags(required=False),
            classifier_tags=ClassifierTags() if task == "classifier" else None,
            regressor_tags=RegressorTags() if task == "regressor" else None,
            requires_fit=False,
        )

    def __repr__(self) -> str:
        rule, by_way = self._rule, sort_steps(self._model).items()
        steps = "".join(f"; {how}: {', '.join(names)}" for how, names in by_way if names)
        details = f"; {self._provenance.verified}{steps}"
        if not self._model.gives_one_class:
            return (
                f"<earlyvote.Predictor: {self._model.head.task}, {rule.n_members} members{details}>"
            )
        members = f"{rule.n_members} members"
        if scorer := self._cascade:
            members = "a learned stage" if scorer.early[0] else "the original alone"
        return (
            f"<earlyvote.Predictor: {members}, {len(self.classes_)} classes, "
            f"{rule.kind} rule, confidence {rule.confidence}{details}>"
        )

    def __getstate__(self) -> Record:
        rest = {"rule": rule_to_record(self._rule), "n_jobs": self.n_jobs}
        rest["provenance"] = self._provenance._asdict()
        return versioned(self._model.to_record() | rest)

    def __setstate__(self, state: Record) -> None:
        model, rule, record = read_pickled_parts(state)
        Predictor.__init__(self, model, rule, record["n_jobs"], read_provenance(record))


def model_of(predictor: Predictor) -> Model:
    """The one way for the rest of the package to reach a predictor's parts."""
    return predictor._model


def compiled_of(predictor: Predictor) -> CompiledModel:
    return predictor._compiled


def explainer_of(predictor: Predictor) -> "Explainer":
    """It knows an explanation's names and shape without any rows. Raises as `explain` would."""
    return predictor._explainer


def provenance_of(predictor: Predictor) -> Provenance:
    return predictor._provenance


def write_predictor(predictor: Predictor, allow_skops: bool) -> Record:
    n_jobs = check_n_jobs(predictor.n_jobs)
    record = write_parts(model_of(predictor), predictor.rule_, n_jobs, allow_skops)
    return record | {"provenance": provenance_of(predictor)._asdict()}


def read_predictor(record: Record, n_jobs: int | None, allow_skops: bool) -> Predictor:
    n_jobs = n_jobs or check_n_jobs(record["n_jobs"])
    return Predictor(*read_parts(record, allow_skops), n_jobs, read_provenance(record))
