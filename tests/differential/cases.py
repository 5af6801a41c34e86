"""Drawing a case from its seed. Ten seeds in a row share one fitted model."""

import contextlib
import zlib
from dataclasses import dataclass
from random import Random

from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from tests.differential import containers, models
from tests.differential.columns import draw_columns, draw_labels, draw_new_rows, one_row

CASES_PER_MODEL = 10
FIRST_EXTENDED = 100_000
"""Seeds below this draw only what commit 7a65708 took, so that it can be compared."""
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

    def __init__(self, seed, is_extended):
        super().__init__(seed)
        self.is_extended = is_extended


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


@dataclass
class Case:
    container: str
    batch: object
    single_rows: list
    description: str
    fingerprint: str
    """It changes with what was drawn, so records of another case are not held against this one."""
    stand_ins: list | None = None
    """What the original is asked in place of the batch and each single row, if those are dicts."""


def draw_model(model_seed):
    """Draw until the library accepts the fit, keeping the library and the shape while it may."""
    random = Random(f"model {model_seed}")
    for attempt in range(1000):
        if attempt % 20 == 0:
            shape = random.choice([*SHAPES, "own categories", "by column"])
            names = [*models.MODELS, "histogram", "histogram"]
            if shape == "own categories":
                names = [name for name in names if name.startswith(models.READ_CATEGORIES)]
            library = random.choice(names)
        with contextlib.suppress(Exception), models.lightgbm_raises():
            is_extended = model_seed * CASES_PER_MODEL >= FIRST_EXTENDED
            return _fit(Draws(f"model {model_seed} {attempt}", is_extended), library, shape)
    raise RuntimeError(f"No model of seed {model_seed} could be fitted.")


def draw_case(seed, fitted):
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
            return Case(name, batch, rows, description, f"{zlib.crc32(repr(drawn).encode()):08x}")
    raise RuntimeError(f"No input of seed {seed} could be built.")


def _draw_requests(parts, fitted, random):
    """Raise unless the model was fitted on pandas's named columns."""
    if not all(isinstance(name, str) for name in fitted.X.columns.tolist()):
        raise ValueError("A dict needs names.")
    pairs = [containers.requests(part, fitted.X, random) for part in parts]
    (batch, *rows), frames = zip(*pairs, strict=True)
    description = f"{fitted.description}\npredicting dicts: {_listing(parts[0])}"
    return Case("dicts", batch, [row for (row,) in rows], description, "dicts", frames)


def _draw_container(random, columns, shape):
    groups = [containers.FRAMES, containers.FRAMES, containers.ARRAYS]
    if any(column.is_category for column in columns):
        groups += [containers.TYPED_FRAMES] * (6 if shape == "own categories" else 1)
    else:
        groups += [containers.ARRAYS, containers.SPARSE, containers.SPARSE]
    return random.choice(list(random.choice(groups)))


def _fit(random, library, shape):
    n_numbers, n_categories = (random.randint(*limits) for limits in SHAPES[shape])
    gap_chance = random.choice([0, 0.1 if library in models.REFUSE_NAN else 0.7])
    is_common = random.is_extended and random.random() < 0.7
    columns = draw_columns(random, n_numbers, n_categories, gap_chance, is_common=is_common)
    container = _draw_container(random, columns, shape)
    if container.startswith("reordered") or "extra" in container:
        raise ValueError("Only the rows to predict may depart from the columns.")
    X = containers.CONTAINERS[container](columns, random)
    y = draw_labels(random, columns, random.choice([2, 2, 2, 3, 5]))
    y = y if library.startswith("XGBoost") else random.choice(models.LABELS)[y]

    model, fit_options = clone(models.MODELS[library].draw(random)), {}
    places = [place for place, column in enumerate(columns) if column.is_category]
    by_place = shape == "own categories" and container not in containers.TYPED_FRAMES
    if library.startswith("XGBoost"):
        types = ["c" if column.is_category else "q" for column in columns] if by_place else None
        model.set_params(enable_categorical=True, feature_types=types)
    elif library == "histogram":
        model.set_params(categorical_features=places if by_place else "from_dtype")
    elif by_place:
        fit_options = {"categorical_feature": places}

    form, output = "estimator", None
    if shape not in ("no pipeline", "own categories"):
        by_name = container in containers.FRAMES | containers.TYPED_FRAMES and random.random() < 0.7
        passes = library.startswith(models.READ_CATEGORIES) and container in containers.TYPED_FRAMES
        steps, output = models.draw_steps(random, shape, columns, by_name, passes)
        model = make_pipeline(*steps, model)
    elif library.startswith(("XGBoost", "LightGBM")):
        form = random.choice(["estimator", "estimator", "estimator", "booster", "file"])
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


def _listing(columns):
    return "".join(f"\n  {column}" for column in columns)
