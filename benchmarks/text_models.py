"""The transformers that benchmarks/text.py measures. Each is trained once, and kept in a folder."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

from benchmarks.data import load_frame

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TRAINING_SHARE, _HELD_OUT = 0.2, 1000
_EPOCHS, _BATCH, _RATE = 2, 32, 1e-4

Original = tuple[SentenceTransformer, LogisticRegression] | transformers.Pipeline


class Texts(NamedTuple):
    training: list[str]
    training_labels: np.ndarray
    calibration: list[str]
    held_out: list[str]
    held_out_labels: np.ndarray


def split_texts(name: str, data_dir: Path) -> Texts:
    """Return texts to train the original on, to calibrate on, and to measure on."""
    frame, y = load_frame(name, data_dir)
    order = np.random.default_rng(0).permutation(len(y))
    texts, y, cut = (
        frame["text"].to_numpy()[order].tolist(),
        y[order],
        int(_TRAINING_SHARE * len(y)),
    )
    return Texts(texts[:cut], y[:cut], texts[cut:-_HELD_OUT], texts[-_HELD_OUT:], y[-_HELD_OUT:])


def minilm_with_head(texts: Texts, folder: Path) -> tuple[SentenceTransformer, LogisticRegression]:
    encoder, path = SentenceTransformer(MINILM, device="cpu"), folder / "head.joblib"
    if not path.exists():
        head = LogisticRegression(C=30, max_iter=300)
        folder.mkdir(parents=True, exist_ok=True)
        joblib.dump(head.fit(encoder.encode(texts.training), texts.training_labels), path)
    return encoder, joblib.load(path)


def fine_tuned(texts: Texts, folder: Path) -> transformers.Pipeline:
    """Return MiniLM with every weight fine-tuned. Its labels are "0", "1", ..."""
    if not (folder / "config.json").exists():
        _fine_tune(texts, folder)
    return transformers.pipeline("text-classification", str(folder), device="cpu")


def _fine_tune(texts: Texts, folder: Path) -> None:
    """Fit the last layer first, and then every weight. From a random head, it takes far longer."""
    torch.manual_seed(0)
    names = {label: str(label) for label in range(texts.training_labels.max() + 1)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, id2label=names)
    random, lengths = np.random.default_rng(0), np.array([len(text) for text in texts.training])

    def batches() -> Iterator[tuple[dict, torch.Tensor]]:
        # Texts of like length share a batch, which saves padding.
        order = np.argsort(lengths * random.lognormal(0, 0.1, len(lengths)))
        for start in random.permutation(np.arange(0, len(order), _BATCH)):
            rows = order[start : start + _BATCH]
            chunk = [texts.training[row] for row in rows]
            batch = tokenizer(chunk, padding=True, return_tensors="pt")
            yield batch, torch.tensor(texts.training_labels[rows])

    with torch.no_grad():
        pooler = model.bert.pooler.dense
        pooler.weight.copy_(torch.eye(len(pooler.weight)))
        pooler.bias.zero_()
        pairs = [(model.bert(**batch).pooler_output, labels) for batch, labels in batches()]
        head = LogisticRegression(C=3, max_iter=300).fit(*map(torch.cat, zip(*pairs, strict=True)))
        model.classifier.weight.copy_(torch.as_tensor(head.coef_))
        model.classifier.bias.copy_(torch.as_tensor(head.intercept_))

    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _RATE, _EPOCHS * len(pairs), pct_start=0.1, anneal_strategy="linear"
    )
    for _ in range(_EPOCHS):
        for batch, labels in batches():
            model(**batch, labels=labels).loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def sentiment() -> transformers.Pipeline:
    return transformers.pipeline("text-classification", SENTIMENT, device="cpu")


class _Exported(torch.nn.Module):
    """A classifier's logits, or an encoder's mean vector of length 1, as MiniLM pools it."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        output = self.network(input_ids=tokens, attention_mask=mask)
        if hasattr(output, "logits"):
            return output.logits
        return torch.nn.functional.normalize((output[0] * mask[..., None]).sum(dim=1))


def int8_copy(original: Original, folder: Path) -> Callable[[list[str], int], np.ndarray]:
    """Return a function of texts and a batch size: the original in int8 ONNX Runtime."""
    is_pair, path = isinstance(original, tuple), folder / "int8.onnx"
    tokenizer = (original[0] if is_pair else original).tokenizer
    if not path.exists():
        source = MINILM if is_pair else original.model.name_or_path
        kind = "AutoModel" if is_pair else "AutoModelForSequenceClassification"
        network = getattr(transformers, kind).from_pretrained(source, attn_implementation="eager")
        batch = tokenizer(["a text", "a rather longer text"], padding=True, return_tensors="pt")
        folder.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(
            _Exported(network).eval(),
            (batch["input_ids"], batch["attention_mask"]),
            whole := folder / "float32.onnx",
            input_names=["tokens", "mask"],
            dynamic_axes={name: {0: "rows", 1: "length"} for name in ("tokens", "mask")},
            dynamo=False,
        )
        # Without reduce_range, products overflow on processors that lack VNNI.
        quantize_dynamic(whole, path, per_channel=True, reduce_range=True)
        whole.unlink()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    def predict(texts: list[str], batch_size: int) -> np.ndarray:
        order, parts = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), batch_size):
            chunk = [texts[row] for row in order[start : start + batch_size]]
            batch = tokenizer(chunk, padding=True, truncation=True, return_tensors="np")
            inputs = {"tokens": batch["input_ids"], "mask": batch["attention_mask"]}
            parts.append(session.run(None, inputs)[0])
        outputs = np.concatenate(parts)[np.argsort(order)]
        if is_pair:
            return original[1].predict(outputs)
        return np.array([original.model.config.id2label[best] for best in outputs.argmax(axis=1)])

    return predict


def predict(original: Original, texts: list[str], batch_size: int) -> np.ndarray:
    """Call the original as a careful user would. A pipeline gets its texts sorted by length."""
    if isinstance(original, tuple):
        return original[1].predict(original[0].encode(texts, batch_size=batch_size))
    order = np.argsort([len(text) for text in texts])
    answers = original([texts[row] for row in order], batch_size=batch_size, truncation=True)
    return np.array([answer["label"] for answer in answers])[np.argsort(order)]
