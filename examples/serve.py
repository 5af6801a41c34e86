"""Serve single rows from a saved model, with FastAPI.

pip install fastapi uvicorn
EARLYVOTE_MODEL=model.ev uvicorn examples.serve:app
curl localhost:8000/predict --json '{"row": [5.1, 3.5, 1.4, null]}'
curl localhost:8000/predict_proba --json '{"row": {"age": 41, "job": "clerk"}}'
curl 'localhost:8000/reasons?k=3' --json '{"row": {"age": 41, "job": "clerk"}}'
curl localhost:8000/status
"""

import dataclasses
import math
import os
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query
from pydantic import BaseModel

import earlyvote

model = earlyvote.load(os.environ["EARLYVOTE_MODEL"], n_jobs=1)
app = FastAPI()


class Request(BaseModel):
    row: dict[str, Any] | list[Any]
    """The values by name, or in the order of the training columns. Use null for a missing value."""


def first_row(answers):
    if isinstance(answers, list):  # The probabilities of several outputs.
        return [first_row(output) for output in answers]
    return (answers.toarray() if hasattr(answers, "toarray") else answers).tolist()[0]


def answer(method, request: Request, pick=first_row):
    # FastAPI calls this from several threads, which can all share one model.
    row = request.row
    if isinstance(row, list):
        row = [math.nan if value is None else value for value in row]
    try:
        return pick(method([row]))
    except (ValueError, TypeError) as error:
        raise HTTPException(422, str(error)) from None


@app.post("/predict")
def predict(request: Request):
    return {"label" if hasattr(model, "classes_") else "value": answer(model.predict, request)}


@app.post("/predict_proba")
def predict_proba(request: Request):
    if not hasattr(model, "predict_proba"):
        raise HTTPException(404, "This model gives no probabilities. Use /predict.")
    classes = model.classes_  # With several outputs, this is a list of arrays.
    classes = [own.tolist() for own in classes] if isinstance(classes, list) else classes.tolist()
    return {"classes": classes, "probabilities": answer(model.predict_proba, request)}


@app.get("/status")
def status():
    """Each worker process has its own account, and reports only the rows that it answered."""
    if not hasattr(model, "status"):
        raise HTTPException(404, "Only a model from earlyvote.online has a status.")
    return dataclasses.asdict(model.status)


@app.post("/reasons")
def reasons(
    request: Request,
    k: Annotated[int, Query(ge=1, le=1000)] = 3,
    largest: bool = True,
    output: int | None = None,
):
    if not hasattr(model, "explain"):
        raise HTTPException(404, "A cascade gives no reasons. Use /predict.")
    pairs = answer(
        model.explain, request, lambda why: why.top(k, largest=largest, output=output)[0]
    )
    return {"reasons": [{"name": name, "value": value} for name, value in pairs]}
