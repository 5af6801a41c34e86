"""Drawing a case from its seed. Ten seeds in a row share one fitted model."""

import contextlib
import zlib
from dataclasses import dataclass
from random import Random

from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from tests.differential import containers, models, more_steps, number_models, texts
from tests.differential.columns import (
    draw_columns,
    draw_labels,
    draw_new_rows,
    draw_scores,
    one_row,
)
from tests.differential.number_questions import CatBoostFile, NumberBooster

CASES_PER_MODEL = 10
FIRST_EXTENDED = 100_000
"""Seeds below this draw only what commit 7a65708 took, so that it can be compared."""
FIRST_NUMBERS = 200_000
"""From this on, they draw the models of `number_models`."""
FIRST_LINEAR_OR_TEXT = 300_000
"""From this on, every third model is a linear one on a table, and the others read text."""
FIRST_MORE_STEPS = 400_000
"""From this on, trees follow the steps of `more_steps`."""
# Numbers of number columns and of category columns, for each way that a model's input starts.
SHAPES = {
    "no pipeline": ((2, 4), (0, 0)),
    "own categories": ((0, 2), (1, 2)),
    "numbers": ((2, 4), (0, 0)),
    "encoder": ((0, 0), (1, 3)),
    "by column": ((1, 3), (0, 2)),
}


class Draws(Random):
    """``is_extended`` says whether requests, combinations and the later steps may be drawn."""

    def __init__(self, seed, is_extended, has_more_steps=False):
        super().__init__(seed)
        self.is_extended, self.has_more_steps = is_extended, has_more_steps


@dataclass
class Fitted:
    estimator: object
    original: object
    """Whose answers count: the estimator, or its Booster."""
    library: str
    shape: str
    form: str
    """What earlyvote is given: the "estimator", its "booster", or the booster's "file"."""
    columns: list
    container: str
    X: object
    description: str
    is_wrapped: bool = False
    """Whether the library's model is inside one that joins or transforms its numbers."""


@dataclass
class Case:
    container: str
    batch: object
    single_rows: list
    description: str
    fingerprint: str
    """It changes with what was drawn, so records of another case are not held against this one."""
    parts: list
    """The columns of the batch, and of each single row."""
    stand_ins: list | None = None
    """What the original is asked in place of the batch and each single row, if those are dicts."""


def draw_model(model_seed):
    """Draw until the library accepts the fit, keeping the library and the shape while it may."""
    random = Random(f"model {model_seed}")
    is_for_numbers = model_seed * CASES_PER_MODEL >= FIRST_NUMBERS
    if model_seed * CASES_PER_MODEL >= FIRST_MORE_STEPS:
        return _draw_with_more_steps(model_seed)
    if model_seed * CASES_PER_MODEL >= FIRST_LINEAR_OR_TEXT:
        return _draw_linear_or_text(model_seed)
    known = number_models.MODELS if is_for_numbers else models.MODELS
    fit = _fit_numbers if is_for_numbers else _fit_classifier
    for attempt in range(1000):
        if attempt % 20 == 0:
            shape = random.choice([*SHAPES, "own categories", "by column"])
            names = [*known, "histogram", "histogram"]
            if shape == "own categories":
                names = [name for name in names if name.startswith(models.READ_CATEGORIES)]
            library = random.choice(names)
        with contextlib.suppress(Exception), models.libraries_raise():
            is_extended = model_seed * CASES_PER_MODEL >= FIRST_EXTENDED
            return fit(Draws(f"model {model_seed} {attempt}", is_extended), library, shape)
    raise RuntimeError(f"No model of seed {model_seed} could be fitted.")


def _draw_linear_or_text(model_seed):
    for attempt in range(1000):
        random = Draws(f"model {model_seed} {attempt}", is_extended=True)
        with contextlib.suppress(Exception), models.libraries_raise():
            if model_seed % 3:
                return _fit_text(random, random.choice(list(texts.LAST)), model_seed % 3 == 2)
            shape = random.choice([shape for shape in SHAPES if shape != "own categories"])
            return _fit_classifier(random, random.choice(list(models.LINEAR)), shape)
    raise RuntimeError(f"No model of seed {model_seed} could be fitted.")


def _draw_with_more_steps(model_seed):
    shape = Random(f"model {model_seed}").choice(["numbers", "numbers", "encoder", "by column"])
    for attempt in range(1000):
        shape = shape if attempt < 200 else "numbers"  # The other libraries may be absent.
        random = Draws(f"model {model_seed} {attempt}", is_extended=True, has_more_steps=True)
        with contextlib.suppress(Exception), models.libraries_raise():
            return _fit_classifier(random, random.choice(list(models.MODELS)), shape)
    raise RuntimeError(f"No model of seed {model_seed} could be fitted.")


def _fit_text(random, library, is_table):
    X = texts.draw_frame(random, 60) if is_table else texts.draw_texts(random, 60)
    y = random.choices(range(random.choice([2, 2, 3])), k=60)
    model = texts.draw_pipeline(random, library, is_table).fit(X, y)
    has_own_code = any(value is texts.stripped for value in model.get_params().values())
    description = f"{library}, text" + ", first stripped" * has_own_code
    container = "pandas" if is_table else "list"
    return Fitted(model, model, library, "text", "estimator", [], container, X, description)


def _draw_text_case(seed, fitted):
    """The original is asked about the same values in the container of its fit."""
    random, is_table = Random(f"case {seed}"), fitted.container == "pandas"
    plain = (texts.draw_frame if is_table else texts.draw_texts)(random, random.choice([3, 40]))
    known = texts.TABLES if is_table else texts.COLUMNS
    is_converted = "stripped" not in fitted.description  # Other code may not read every container.
    name = random.choice(list(known)) if is_converted else fitted.container
    make = known[name]
    description, stand_ins = f"{fitted.description}\npredicting {name}", [plain, plain[:1]]
    return Case(name, make(plain), [make(plain[:1])], description, "text", [], stand_ins)


def draw_case(seed, fitted):
    if fitted.shape == "text":
        return _draw_text_case(seed, fitted)
    n_single_rows = 1 if hasattr(fitted.estimator, "steps") else 3  # Pipelines are slow to ask.
    for attempt in range(1000):
        random = Random(f"case {seed} {attempt}")
        columns = draw_new_rows(random, fitted.columns, random.choice([5, 40, 40, 40, 40, 700]))
        name = _draw_container(random, columns, fitted.shape)
        name = fitted.container if random.random() < 0.25 else name
        parts = [columns, *(one_row(columns, row) for row in range(n_single_rows))]
        style = random.getrandbits(32)
        with contextlib.suppress(Exception):  # Not every container holds every type.
            if seed >= FIRST_EXTENDED and random.random() < 0.3:
                return _draw_requests(parts, fitted, random)
            batch, *rows = (containers.CONTAINERS[name](part, Random(style)) for part in parts)
            description = f"{fitted.description}\npredicting {name}: {_listing(columns)}"
            drawn = description, style, columns[0].picks.tolist()
            fingerprint = f"{zlib.crc32(repr(drawn).encode()):08x}"
            return Case(name, batch, rows, description, fingerprint, parts)
    raise RuntimeError(f"No input of seed {seed} could be built.")


def _draw_requests(parts, fitted, random):
    """Raise unless the model was fitted on pandas's named columns."""
    if not all(isinstance(name, str) for name in fitted.X.columns.tolist()):
        raise ValueError("A dict needs names.")
    pairs = [containers.requests(part, fitted.X, random) for part in parts]
    (batch, *rows), frames = zip(*pairs, strict=True)
    description = f"{fitted.description}\npredicting dicts: {_listing(parts[0])}"
    return Case("dicts", batch, [row for (row,) in rows], description, "dicts", parts, frames)


def _draw_container(random, columns, shape):
    groups = [containers.FRAMES, containers.FRAMES, containers.ARRAYS]
    if any(column.is_category for column in columns):
        groups += [containers.TYPED_FRAMES] * (6 if shape == "own categories" else 1)
    else:
        groups += [containers.ARRAYS, containers.SPARSE, containers.SPARSE]
    return random.choice(list(random.choice(groups)))


def _draw_table(random, library, shape):
    n_numbers, n_categories = (random.randint(*limits) for limits in SHAPES[shape])
    gap_chance = random.choice([0, 0.1 if library.startswith(models.REFUSE_NAN) else 0.7])
    is_common = random.is_extended and random.random() < 0.7
    columns = draw_columns(random, n_numbers, n_categories, gap_chance, is_common=is_common)
    container = _draw_container(random, columns, shape)
    if container.startswith("reordered") or "extra" in container:
        raise ValueError("Only the rows to predict may depart from the columns.")
    return columns, container, containers.CONTAINERS[container](columns, random)


def _declare_categories(model, library, shape, columns, container):
    """Tell the model which columns hold categories, or give the options that tell its fit."""
    places = [place for place, column in enumerate(columns) if column.is_category]
    by_place = shape == "own categories" and container not in containers.TYPED_FRAMES
    if library.startswith("XGBoost"):
        types = ["c" if column.is_category else "q" for column in columns] if by_place else None
        model.set_params(enable_categorical=True, feature_types=types)
    elif library.startswith("histogram"):
        model.set_params(categorical_features=places if by_place else "from_dtype")
    elif library.startswith("CatBoost"):
        return {"cat_features": places} if shape == "own categories" else {}
    elif by_place:
        return {"categorical_feature": places}
    return {}


def _draw_form(random, model, library, shape, columns, container):
    """Give the model, in a pipeline if the shape has one, its form, and the pipeline's output."""
    if shape not in ("no pipeline", "own categories"):
        by_name = container in containers.FRAMES | containers.TYPED_FRAMES and random.random() < 0.7
        if random.has_more_steps:
            if container.startswith("untidy"):  # PolynomialFeatures then makes XGBoost abort.
                raise ValueError("These steps misread repeated entries.")
            steps = more_steps.draw_steps(random, shape, columns, by_name)
            return make_pipeline(*steps, model), "estimator", None
        passes = library.startswith(models.READ_CATEGORIES) and container in containers.TYPED_FRAMES
        steps, output = models.draw_steps(random, shape, columns, by_name, passes)
        return make_pipeline(*steps, model), "estimator", output
    if library.startswith(("XGBoost", "LightGBM")):
        return model, random.choice(["estimator"] * 3 + ["booster", "file"]), None
    if library.startswith("CatBoost"):
        return model, random.choice(["estimator", "estimator", "file"]), None
    return model, "estimator", None


def _fit_classifier(random, library, shape):
    columns, container, X = _draw_table(random, library, shape)
    y = draw_labels(random, columns, random.choice([2, 2, 2, 3, 5]))
    y = y if library.startswith("XGBoost") else random.choice(models.LABELS)[y]
    model = clone((models.MODELS | models.LINEAR)[library].draw(random))
    fit_options = _declare_categories(model, library, shape, columns, container)
    model, form, output = _draw_form(random, model, library, shape, columns, container)
    if random.is_extended and form == "estimator" and not fit_options and random.random() < 0.25:
        if hasattr(model, "steps") and random.random() < 0.5:
            model.steps[-1] = "last", models.draw_combination(random, model[-1])
        else:
            model = models.draw_combination(random, model)
    elif form != "estimator":  # A Booster's output is then plainly its probabilities.
        model.set_params(objective=None if library.startswith("LightGBM") else "binary:logistic")
    elif library == "XGBoost" and not hasattr(model, "steps") and random.random() < 0.3:
        model.set_params(early_stopping_rounds=1)  # Other labels make it stop at once.
        fit_options = {"eval_set": [(X, y[::-1])], "verbose": False}
    model.fit(X, y, **fit_options)
    original = model if form == "estimator" else models.BareBooster(model)
    description = (
        f"{library} as {form}, {shape}, {len(set(y))} classes, output {output}\n"
        f"fitted on {container}: {_listing(columns)}"
    )
    return Fitted(model, original, library, shape, form, columns, container, X, description)


def _fit_numbers(random, library, shape):
    columns, container, X = _draw_table(random, library, shape)
    inner, target = number_models.MODELS[library].draw(random)
    fit_options = _declare_categories(inner, library, shape, columns, container)
    fit_options |= number_models.ranking_options(inner, len(columns[0].picks))
    model, form, output = _draw_form(random, inner, library, shape, columns, container)
    is_catboost = library.startswith("CatBoost")
    if form != "estimator" and not is_catboost and number_models.gives_classes(inner, target):
        form = "estimator"  # The earlier seeds have a Booster that gives labels.
    may_wrap = form == "estimator" and not fit_options and library != "isolation forest"
    is_wrapped = may_wrap and random.random() < (0.6 if "classifier" in library else 0.3)
    if is_wrapped and model is not inner and random.random() < 0.5:
        wrapper, target = number_models.draw_wrapper(random, inner, target)
        model.steps[-1] = "last", wrapper
    elif is_wrapped:
        model, target = number_models.draw_wrapper(random, model, target)
    elif model is not inner:
        fit_options = {f"{model.steps[-1][0]}__{k}": v for k, v in fit_options.items()}
    y = number_models.TARGETS[target](draw_scores(random, columns, 3))
    if model is inner and library in ("XGBoost", "LightGBM") and random.random() < 0.3:
        model.set_params(early_stopping_rounds=1)  # Other targets make it stop at once.
        fit_options |= {"eval_set": [(X, y[::-1])]}
    with contextlib.redirect_stdout(None):
        number_models.fit(model, X, y, fit_options)
    if form == "estimator":
        original = model
    elif is_catboost:
        original = CatBoostFile(model, random.choice(["cbm", "json"]))
    else:
        original = NumberBooster(model, form == "file")
    description = (
        f"{library} as {form}, {shape}, {target}, output {output}\n"
        f"fitted on {container}: {_listing(columns)}"
    )
    drawn = library, shape, form, columns, container, X, description
    return Fitted(model, original, *drawn, is_wrapped)


def _listing(columns):
    return "".join(f"\n  {column}" for column in columns)
