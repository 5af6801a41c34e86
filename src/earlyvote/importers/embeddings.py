"""Reading a table of token embeddings: a loaded transformer's, or one in a folder or on the hub."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.cascade.text import TermTable
from earlyvote.model.cascade.text_originals import find_encoder
from earlyvote.model.cascade.words import fold, hash_pieces
from earlyvote.model.members.member import is_module
from earlyvote.support.extras import install_command

Vocabulary = Mapping[str, int]
"""Each token's row in the table."""

_MOST_WIDTH = 384  # A wider table is reduced to its principal components.
_SAMPLED_ROWS = 20_000
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1", "I64": "<i8"}
_DTYPES["I32"] = "<i4"
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {256 + n: byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
"""A byte-level vocabulary, such as GPT-2's, spells each unprintable byte as a later character."""


def own_embeddings(model: object) -> TermTable | None:
    """Return the input embeddings of the transformer inside a model, if it has one."""
    if (encoder := find_encoder(model)) is None:
        return None
    vocabulary = encoder.tokenizer.get_vocab()
    layers = (encoder if is_module(encoder) else encoder.model).modules()
    tables = [layer.weight for layer in layers if hasattr(layer, "num_embeddings")]
    # Tables of positions are shorter than the vocabulary, or come after the tokens' own.
    table = next((t for t in tables if hasattr(t, "shape") and 2 * len(t) > len(vocabulary)), None)
    return None if table is None else _as_table(vocabulary, table.detach().float().cpu().numpy())


def named_embeddings(name: object) -> TermTable:
    """Return the table that the user's ``embedding`` stands for."""
    if not isinstance(name, str | os.PathLike):
        if (table := own_embeddings(name)) is None:
            raise TypeError(
                "embedding must be a model's name on the Hugging Face hub, a folder, a pipeline "
                f"or a SentenceTransformer; got a {type(name).__name__}."
            )
        return table
    find = _find_in_folder if Path(name).is_dir() else _download
    weights = find(os.fspath(name), "model.safetensors")
    vocabulary = _read_vocabulary(find(os.fspath(name), "tokenizer.json", "vocab.txt"))
    return _as_table(vocabulary, _read_table(weights, len(vocabulary)))


def _find_in_folder(folder: str, *files: str) -> Path:
    """Return the first of the files that exists."""
    for file in files:
        if (path := Path(folder, file)).is_file():
            return path
    raise ValueError(f"embedding={folder!r} must hold {' or '.join(files)}.")


def _download(name: str, *files: str) -> Path:
    """Return the first of the files that a model on the hub has."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ImportError(
            f"embedding={name!r} is not a folder. To download it: {install_command('hub')}"
        ) from None
    for file in files:
        try:
            return Path(hf_hub_download(name, file))
        except (errors.EntryNotFoundError, OSError, ValueError) as error:
            cause = error
    raise ValueError(
        f"embedding={name!r} is not a folder, and its {' or '.join(files)} could not be "
        f"downloaded: {cause}"
    ) from cause


def _read_vocabulary(path: Path) -> Vocabulary:
    text = path.read_text("utf-8")
    if path.suffix == ".txt":
        return {token: row for row, token in enumerate(text.removesuffix("\n").split("\n"))}
    tokens = json.loads(text)["model"]["vocab"]  # A unigram model lists [token, score] pairs.
    return tokens if isinstance(tokens, dict) else {t: row for row, (t, _) in enumerate(tokens)}


def _read_table(path: Path, n_tokens: int) -> NDArray[Any]:
    """Read only the tokens' table from a safetensors file: a JSON header, and then raw arrays."""
    with path.open("rb") as file:
        start = 8 + (size := int.from_bytes(file.read(8), "little"))
        if start > path.stat().st_size:
            raise ValueError(f"{path} is not a safetensors file. Download it again.")
        header = json.loads(file.read(size))

    def read(name: str) -> NDArray[Any]:
        shape, dtype, offsets = (header[name][key] for key in ("shape", "dtype", "data_offsets"))
        values = np.fromfile(path, _DTYPES[dtype], np.prod(shape), offset=start + offsets[0])
        is_short = dtype == "BF16"  # It holds the upper half of a float32.
        return ((values.astype("<u4") << 16).view("<f4") if is_short else values).reshape(shape)

    if "embeddings" in header:  # Model2Vec's layout. Several tokens may share a row.
        return read("embeddings")[read("mapping") if "mapping" in header else slice(None)]
    excess = {
        name: abs(entry["shape"][0] - n_tokens)
        for name, entry in header.items()
        if any(word in name for word in ("embed", "wte", "shared")) and "pos" not in name
        if len(entry["shape"]) == 2 and entry["dtype"] in _DTYPES
    }
    if not excess:
        raise ValueError(f"{path} holds no table of token embeddings. Name another embedding.")
    return read(min(excess, key=excess.__getitem__))


def _as_table(vocabulary: Vocabulary, vectors: NDArray[Any]) -> TermTable:
    tokens = sorted((t for t, row in vocabulary.items() if row < len(vectors)), key=vocabulary.get)  # type: ignore[arg-type]
    mark = max(("##", "\u2581", "\u0120"), key=lambda m: sum(t.startswith(m) for t in tokens))
    found: dict[tuple[bytes, bool], int] = {}
    for token in tokens:
        piece = token.removeprefix(mark)
        if mark == "\u0120":
            piece = piece.translate(_BYTES).encode("latin-1", "replace").decode(errors="replace")
        # WordPiece marks the later pieces of a word, and the other kinds mark the first.
        key = fold(piece).encode(errors="replace"), token.startswith(mark) != (mark == "##")
        if key not in found or fold(piece) == piece:  # Texts are read in lower case.
            found[key] = vocabulary[token]
    keys, first = np.unique(hash_pieces(*zip(*found, strict=True)), return_index=True)
    vectors = np.nan_to_num(vectors[np.array([*found.values()])[first]].astype(np.float32))
    if vectors.shape[1] > _MOST_WIDTH:
        sample = vectors[:: 1 + len(vectors) // _SAMPLED_ROWS]
        vectors = vectors @ np.linalg.eigh(sample.T @ sample)[1][:, -_MOST_WIDTH:]
    return TermTable.quantised(keys, vectors, np.linalg.norm(vectors, axis=1))
