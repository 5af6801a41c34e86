"""An MLflow flavour, which ``mlflow models serve`` and ``mlflow.pyfunc`` can run."""

import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from earlyvote import __version__
from earlyvote.compiler.inputs import InputSpec
from earlyvote.loading import load
from earlyvote.predictor import Predictor, model_of
from earlyvote.storage.records import needs_original
from earlyvote.support.aliases import PathLike
from earlyvote.support.extras import install_command
from earlyvote.tools import facts

try:
    import yaml
    from mlflow import artifacts, pyfunc
    from mlflow.exceptions import MlflowException
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
    from mlflow.types.schema import AnyType
except ImportError:
    raise ImportError(f"earlyvote.mlflow needs MLflow: {install_command('mlflow')}") from None

__all__ = ["load_model", "log_model", "save_model"]

FLAVOR_NAME = "earlyvote"
_FILE, _CODE = "model.ev", "code"
_METHODS = "predict", "predict_proba", "decision_function"
_NEEDED: tuple[str, ...] = (
    "mlflow",
    "lazy-loader",
    "narwhals",
    "numba",
    "numpy",
    "pandas",
    "scikit-learn",
    "scipy",
    "joblib",
    "llvmlite",
    "threadpoolctl",
    "tqdm",
)


def save_model(
    model: Any,
    path: PathLike,
    *,
    allow_skops: bool = False,
    extra_pip_requirements: Sequence[str] = (),
    mlflow_model: Any = None,
) -> None:
    """Write a folder that MLflow can serve, with a signature and pinned requirements.

    Parameters
    ----------
    model : Predictor, EarlyVoteClassifier or EarlyVoteRegressor
        It is stored as a ``.ev`` file, with no pickle.
    path : str or path
        A folder that is empty or does not exist yet. It appears whole, or not at all.
    allow_skops : bool, default=False
        As for `earlyvote.Predictor.save`. Loading such a folder then opens its skops parts.
    extra_pip_requirements : list of str, optional
        More lines for ``requirements.txt``.
    mlflow_model : mlflow.models.Model, optional
        The description to add this flavour to. `log_model` passes one.
    """
    fast, folder = getattr(model, "predictor_", model), Path(path).absolute()
    if not isinstance(fast, Predictor):
        raise TypeError(
            f"Cannot save this {type(model).__name__} for MLflow. Pass the result of "
            "earlyvote.accelerate or earlyvote.load, or a fitted EarlyVoteClassifier or "
            "EarlyVoteRegressor."
        )
    if needs_original(model_of(fast), allow_skops):
        raise TypeError(
            "A first stage for text is saved without its original, so MLflow could not serve it. "
            "For a scikit-learn pipeline, pass allow_skops=True. Otherwise, write a PythonModel "
            "that calls earlyvote.load(path, original=model)."
        )
    if isinstance(extra_pip_requirements, str):
        raise TypeError("extra_pip_requirements must be a list of requirements, and not one text.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(f"{path} already exists. Choose a new folder, or an empty one.")

    description = mlflow_model or Model()
    description.signature = _signature(fast)
    description.add_flavor(FLAVOR_NAME, data=_FILE, version=__version__)
    pyfunc.add_to_model(
        description,
        loader_module=__name__,
        code=_CODE,
        conda_env="conda.yaml",
        python_env="python_env.yaml",
        allow_skops=allow_skops,
    )
    needed = [f"{name}=={metadata.version(name)}" for name in _NEEDED + ("skops",) * allow_skops]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "model")).mkdir()
        fast.save(draft / _FILE, allow_skops=allow_skops)
        # earlyvote is not on PyPI, where anyone could take its name, so the folder holds a copy.
        source, ignore = Path(__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, draft / _CODE / "earlyvote", ignore=ignore)
        _write_environment(draft, [*needed, *extra_pip_requirements])
        description.save(draft / "MLmodel")
        if folder.exists():
            folder.rmdir()
        draft.rename(folder)


def log_model(model: Any, name: str, **options: Any) -> Any:
    """Log a model in the current MLflow run.

    Parameters
    ----------
    model : Predictor, EarlyVoteClassifier or EarlyVoteRegressor
        As for `save_model`.
    name : str
        The logged model's name.
    **options
        The options of `save_model`, and those of MLflow's own ``Model.log``, such as
        ``registered_model_name``.

    Returns
    -------
    mlflow.models.model.ModelInfo
    """
    return Model.log(None, sys.modules[__name__], name=name, model=model, **options)


def load_model(model_uri: PathLike, n_jobs: int | None = None, *, allow_skops: bool = False) -> Any:
    """Return the predictor that `save_model` or `log_model` stored. No code from it is run.

    Parameters
    ----------
    model_uri : str or path
        A folder, or any MLflow address, such as ``"models:/churn/3"``.
    n_jobs, allow_skops
        As for `earlyvote.load`.

    Returns
    -------
    Predictor
    """
    folder = Path(artifacts.download_artifacts(str(model_uri)))
    if FLAVOR_NAME not in (flavours := Model.load(str(folder)).flavors):
        raise ValueError(
            f"{model_uri} has the flavours {', '.join(flavours)}, and none of earlyvote's. To "
            "convert it, pass its folder to earlyvote.accelerate."
        )
    return load(folder / _FILE, n_jobs, allow_skops=allow_skops)


class _Served:
    """What ``mlflow.pyfunc.load_model`` wraps."""

    def __init__(self, fast: Predictor) -> None:
        self._fast, self._columns = fast, facts.wanted_columns(fast)

    def get_raw_model(self) -> Predictor:
        return self._fast

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        try:
            return self._answer(data, (params or {}).get("method", "predict"))
        except ValueError as error:  # MLflow's server hides the message of any other kind of error.
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _answer(self, data: Any, method: str) -> Any:
        offered = [name for name in _METHODS if hasattr(self._fast, name)]
        if method not in offered:
            raise ValueError(f"method must be one of {', '.join(offered)}; got {method!r}.")
        if len(data) == 0 and method == "predict":
            return facts.no_answers(self._fast)
        # MLflow has dropped the columns' dtypes, "category" included. Requests need none.
        has_names = self._columns[0].name is not None
        rows = data.to_dict("records") if has_names else data.to_numpy(object).tolist()
        return facts.as_array(getattr(self._fast, method)(rows or data))


def _load_pyfunc(path: str) -> _Served:
    """MLflow calls this, by its name. It has put the folder's code on the path already."""
    allow_skops = Model.load(path).flavors[pyfunc.FLAVOR_NAME]["allow_skops"]
    return _Served(load(Path(path, _FILE), allow_skops=allow_skops))


def _signature(fast: Predictor) -> Any:
    """Every column has the type "any", as MLflow would refuse integers for a "double" column.

    That type also allows nulls. The predictor checks the values, and names any that it refuses.
    """
    if not (columns := facts.wanted_columns(fast)):
        raise TypeError("MLflow needs a signature, and this model does not tell its columns.")
    if columns[0].name is None:
        inputs = [ColSpec(AnyType()) for _ in columns]
    else:
        # LightGBM stores a space as an underscore, so a request may spell such a name either way.
        respells = any(InputSpec(part).respells for part in model_of(fast).walk())
        inputs = []
        for name in (str(column.name) for column in columns if column.kind != "unused"):
            spellings = dict.fromkeys([name, name.replace("_", " ")] if respells else [name])
            inputs += [ColSpec(AnyType(), own, required=len(spellings) == 1) for own in spellings]
    answers = facts.no_answers(fast)
    dtype = answers.dtype if answers.dtype.kind in "fiub" else np.dtype(str)
    outputs = [TensorSpec(dtype, (-1, *answers.shape[1:]))]
    method = ParamSpec("method", "string", "predict")
    return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema([method]))


def _write_environment(folder: Path, requirements: list[str]) -> None:
    """Write the three files from which MLflow builds a virtual or a conda environment."""
    python = ".".join(map(str, sys.version_info[:3]))
    virtual = {"python": python, "build_dependencies": ["pip"]}
    conda = {"name": "mlflow-env", "channels": ["conda-forge"]}
    files = {
        "requirements.txt": "\n".join(requirements) + "\n",
        "python_env.yaml": yaml.safe_dump({**virtual, "dependencies": ["-r requirements.txt"]}),
        "conda.yaml": yaml.safe_dump(
            {**conda, "dependencies": [f"python={python}", "pip", {"pip": requirements}]}
        ),
    }
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
