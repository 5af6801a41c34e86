"""Serve single rows from a saved model, with FastAPI.

pip install fastapi uvicorn
EARLYVOTE_MODEL=model.ev uvicorn examples.serve:app
curl localhost:8000/predict --json '{"row": [5.1, 3.5, 1.4, null]}'
curl localhost:8000/predict_proba --json '{"row": {"age": 41, "job": "clerk"}}'
"""

import math
import os
from typing import Any

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

import earlyvote

model = earlyvote.load(os.environ["EARLYVOTE_MODEL"], n_jobs=1)
app = FastAPI()


class Request(BaseModel):
    row: dict[str, Any] | list[Any]
    """The values by name, or in the order of the training columns. A missing one is null."""


def answer(method, request: Request):
    # FastAPI calls this from several threads, which can all share one model.
    row = request.row
    if isinstance(row, list):
        row = [math.nan if value is None else value for value in row]
    try:
        return method([row]).tolist()[0]
    except (ValueError, TypeError) as error:
        raise HTTPException(422, str(error)) from None


@app.post("/predict")
def predict(request: Request):
    return {"label": answer(model.predict, request)}


@app.post("/predict_proba")
def predict_proba(request: Request):
    shares = answer(model.predict_proba, request)
    return {"classes": model.classes_.tolist(), "probabilities": shares}
