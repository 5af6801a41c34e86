"""A first stage for text, calibrated and online."""

import asyncio
import pickle
import re
import sys
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import earlyvote as ev
from earlyvote.importers.embeddings import named_embeddings
from earlyvote.model.cascade import words
from earlyvote.predictor import model_of
from tests.storage.releases.models import write_embedding

TOPICS = {
    "food": ["bread", "soup", "apples", "cheese"],
    "money": ["loan", "bank", "savings", "coins"],
    "travel": ["train", "hotel", "flights", "ticket"],
}
FILLERS = ["please", "my", "the", "is", "where", "what", "about", "some", "today", "again"]
WORDS = [*FILLERS, *(word for topic in TOPICS.values() for word in topic)]
CLASSES = list(TOPICS)
BUDGET = {"max_disagreement": 0.05}


def make_texts(n_texts, seed):
    random = np.random.default_rng(seed)
    topics = random.choice(CLASSES, n_texts)
    drawn = ([*random.choice(TOPICS[topic], 2), *random.choice(WORDS, 4)] for topic in topics)
    return [" ".join(random.permutation(each)).capitalize() + "?" for each in drawn]


TEXTS, NEW = make_texts(800, 0), make_texts(400, 1)


def count_topics(texts):
    assert type(texts) is list
    found = [re.findall(r"\w+", text.lower()) for text in texts]
    return np.array([[sum(map(own.count, TOPICS[name])) for name in CLASSES] for own in found])


def classify(texts):
    return [CLASSES[best] for best in count_topics(texts).argmax(axis=1)]


class Counting:
    """A function that counts its queries, and fails after ``limit`` of them."""

    def __init__(self, limit=np.inf):
        self.asked, self.limit = Counter(), limit

    def __call__(self, texts):
        if self.asked.total() + len(texts) > self.limit:
            raise ConnectionError("The service is down.")
        self.asked.update(texts)
        return classify(texts)


def stage_of(fast):
    return model_of(fast).scorer.early[0]


def assert_imitates(fast, X, labels, most_passed=0.4):
    decision = fast.decide(X)
    assert decision.stage.mean() < most_passed
    assert np.mean(decision.labels != labels) <= 0.07
    assert_array_equal(decision.labels[decision.stage == 1], np.array(labels)[decision.stage == 1])


@pytest.fixture(scope="module")
def fast():
    return ev.accelerate(classify, classes=CLASSES, calibration=pd.Series(TEXTS), **BUDGET)


def test_a_function_gets_a_list_and_a_text_has_one_answer(fast):
    assert_imitates(fast, NEW, classify(NEW))
    expected = fast.decide(NEW[:40])
    for container in (tuple, np.array, pd.Series, pl.Series, pd.DataFrame):
        assert_array_equal(fast.decide(container(NEW[:40])).votes, expected.votes)
    assert_array_equal([fast.decide([text]).votes[0] for text in NEW[:40]], expected.votes)
    assert fast.predict([]).shape == (0,)
    assert fast.audit(pd.Series(NEW), original=classify).disagreement <= 0.07
    with pytest.raises(ValueError, match=r"Pass \[text\]"):
        fast.predict(NEW[0])


def test_empty_long_and_foreign_texts_go_to_the_original(fast):
    sure = "bank loan coins savings "
    strange = [
        "",
        " \n",
        "?!",
        sure * 20,
        sure + "je ne sais pas du tout",
        sure + "我的银行卡在哪里",
    ]
    assert fast.decide([sure, sure + "\ud800", *strange]).stage.tolist() == [0, 0] + [1] * 6
    with pytest.raises(AttributeError, match="NoneType"):  # The original's own error.
        fast.predict([sure, None])


def test_no_text_is_asked_twice_and_an_interrupted_run_resumes(tmp_path):
    options = {"classes": CLASSES, "calibration": TEXTS + TEXTS[:90], "max_queries": 700, **BUDGET}
    path, failing, working = tmp_path / "answers.db", Counting(limit=600), Counting()
    with pytest.raises(ConnectionError):
        ev.accelerate(failing, answers=path, **options)
    resumed = ev.accelerate(working, answers=path, **options)
    asked = failing.asked + working.asked
    assert (failing.asked.total(), max(asked.values())) == (512, 1)
    assert 600 < asked.total() <= 700
    assert b"bank" not in path.read_bytes().lower()
    assert_array_equal(
        resumed.decide(NEW).votes, ev.accelerate(classify, **options).decide(NEW).votes
    )
    with pytest.raises(ValueError, match="another model"):
        ev.accelerate(working, answers=path, **options | {"classes": CLASSES[::-1]})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": TEXTS[:20]}, ValueError, "needs at least 59"),
        ({"answers": __file__}, ValueError, "Cannot keep answers"),
        ({"answers": {}}, TypeError, "a file's path"),
        ({"embedding": 3}, TypeError, "embedding must be"),
        ({"embedding": "."}, ValueError, "must hold model.safetensors"),
        ({"costly_columns": [0]}, ValueError, "is for a table"),
        ({"calibration": np.ones((99, 2)), "answers": "x"}, ValueError, "are for text"),
    ],
)
def test_bad_options_are_refused_before_any_query(options, error, message):
    with pytest.raises(error, match=message):
        ev.accelerate(
            Counting(limit=0), classes=CLASSES, **{"calibration": TEXTS} | options, **BUDGET
        )


def test_a_saved_stage_is_loaded_with_its_original(fast, tmp_path):
    fast.save(path := tmp_path / "text.ev")
    for copy in (ev.load(path, original=classify), pickle.loads(pickle.dumps(fast))):
        assert_array_equal(copy.decide(NEW).votes, fast.decide(NEW).votes)
    assert b"bank" not in path.read_bytes()
    other = make_pipeline(TfidfVectorizer(), MultinomialNB()).fit(["aa", "bb"], [0, 1])
    for original, message in [(None, "original=model"), (3, "got a int"), (other, "other classes")]:
        with pytest.raises(ValueError, match=message):
            ev.load(path, original=original)
    ev.accelerate(LogisticRegression().fit([[0], [1]], [0, 1])).save(path)
    with pytest.raises(ValueError, match="Leave original out"):
        ev.load(path, original=classify)


def test_a_word_from_few_texts_is_not_stored():
    texts = [f"{TEXTS[0]} zqxsecret"] * 20 + [f"{text} zqxcommon" for text in TEXTS[:9]] + TEXTS
    fast = ev.accelerate(classify, classes=CLASSES, calibration=texts, **BUDGET)
    keys = words.hash_words(words.split_words(["zqxsecret zqxcommon"])).values
    assert np.isin(keys, stage_of(fast).texts[0].ngrams.keys).tolist() == [False, True]


@pytest.mark.parametrize(
    "tokens",
    [
        ["un", "unb", "##eliev", "##able", "##e", "cafe", "!", "able"],
        ["\u2581un", "\u2581Unb", "eliev", "able", "e", "\u2581café", "\u2581!", "\u2581able"],
        ["\u0120un", "\u0120unb", "eliev", "able", "e", "\u0120cafÃ©", "\u0120!", "\u0120able"],
    ],
    ids=["WordPiece", "SentencePiece", "bytes"],
)
def test_a_text_is_cut_into_the_longest_pieces(tokens, tmp_path):
    write_embedding(tmp_path, tokens, np.eye(8))
    table = named_embeddings(tmp_path)
    found = words.find_pieces(words.split_words(["Unbelievable CAFÉ!", "", "able"]), table.keys)
    expected = [np.array([0, 1, 1, 1, 0, 1, 1, 0]) / 5**0.5, np.zeros(8), np.eye(8)[7]]
    assert_allclose(table.embed(found), expected, atol=1e-6)


def test_a_scikit_learn_pipeline_reads_each_text_once(tmp_path):
    seen = Counter()
    noting = FunctionTransformer(lambda texts: seen.update(texts) or texts)
    model = make_pipeline(noting, TfidfVectorizer(), MultinomialNB()).fit(NEW, classify(NEW))
    seen.clear()
    fast = ev.accelerate(model, calibration=TEXTS, cost=1000, **BUDGET)
    assert (set(seen), max(seen.values())) == (set(TEXTS), 1)
    assert_imitates(fast, NEW, model.predict(NEW))
    assert_array_equal(fast.predict_proba(NEW), model.predict_proba(NEW))
    fast.save(tmp_path / "text.ev")
    loaded = ev.load(tmp_path / "text.ev", original=model)
    assert_array_equal(loaded.predict(NEW), fast.predict(NEW))


def test_a_module_that_takes_texts_and_returns_scores():
    torch = pytest.importorskip("torch")

    class Module(torch.nn.Module):
        def forward(self, texts):
            return torch.tensor(count_topics(texts) - [0, 0.1, 0.2])

    fast = ev.accelerate(Module(), classes=CLASSES, calibration=TEXTS, **BUDGET)
    assert_imitates(fast, NEW, classify(NEW))


@pytest.mark.parametrize("texts", [[""] * 300, [chr(0x4E00 + n) for n in range(300)]])
def test_texts_with_nothing_in_common_leave_the_original_alone(texts):
    with pytest.warns(UserWarning, match="The original runs alone"):
        fast = ev.accelerate(classify, classes=CLASSES, calibration=texts, **BUDGET)
    assert fast.predict(NEW).tolist() == classify(NEW)


def test_a_table_may_have_columns_of_text(tmp_path):
    def table(texts):
        notes = [text if row % 9 else "" for row, text in enumerate(texts)]
        return pd.DataFrame({"urgent": np.arange(len(texts)) % 4 // 3, "note": notes})

    X, new = table(TEXTS), table(NEW)
    steps = make_column_transformer((TfidfVectorizer(), "note"), remainder="passthrough")
    labels = np.where(X["urgent"], "urgent", classify(X["note"].tolist()))
    model = make_pipeline(steps, MultinomialNB()).fit(X, labels)
    fast = ev.accelerate(model, calibration=X, cost=1000, **BUDGET)
    assert_imitates(fast, new, model.predict(new))
    assert fast.decide(new.iloc[[27]]).stage == 0  # A blank note is common here.
    assert fast.decide({"urgent": 1, "note": "je ne sais pas"}).stage == 1
    fast.save(tmp_path / "table.ev", allow_skops=True)
    loaded = ev.load(tmp_path / "table.ev", allow_skops=True)
    assert_array_equal(loaded.decide(pl.from_pandas(new)).votes, fast.decide(new).votes)


def test_online_learns_a_text_stage_from_an_async_function(tmp_path):
    async def ask(texts):
        return classify(texts)

    write_embedding(tmp_path, WORDS, np.eye(len(WORDS)))
    live = ev.online(ask, classes=CLASSES, embedding=tmp_path, random_state=0, **BUDGET)
    stream, path = make_texts(3900, 2), tmp_path / "live.ev"
    labels = [*asyncio.run(live.apredict(pd.Series(stream[:9])))]
    live.save(path)  # It can be saved before it has learned anything.
    labels += [*asyncio.run(live.apredict(np.array(stream[9:])))]
    assert np.mean(np.array(labels) != classify(stream)) <= 0.05
    assert live.status.early_share > 0.2
    live.save(path)
    loaded = ev.load(path, original=classify)
    assert loaded.status.n_rows == 0
    loaded = ev.online(loaded, random_state=0, **BUDGET)
    loaded.predict(stream)
    assert (loaded.status.n_fits, loaded.status.early_share > 0.2) == (0, True)


def test_a_coroutine_that_nothing_would_await_is_refused_by_name():
    async def ask(texts):
        return classify(texts)

    with pytest.raises(TypeError, match="async def"):
        ev.accelerate(ask, classes=CLASSES, calibration=TEXTS, **BUDGET)
    with pytest.raises(TypeError, match="async def"):
        asyncio.run(ev.online(lambda texts: ask(texts), classes=CLASSES, **BUDGET).apredict(NEW))


def test_online_does_not_keep_the_whole_of_a_long_text():
    live, text = ev.online(classify, classes=CLASSES, **BUDGET), "bank " * 20_000
    n_references = sys.getrefcount(text)
    assert live.predict([text]).tolist() == ["money"]
    assert sys.getrefcount(text) == n_references


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    """A folder with a classifier that was trained for a moment, so that it gives every class."""
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", *WORDS]
    vocabulary = {token: row for row, token in enumerate(tokens)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_max_length=16)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        num_hidden_layers=1,
        num_attention_heads=1,
        id2label=dict(enumerate(CLASSES[::-1])),
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config)
    batch = tokenizer(NEW, return_tensors="pt")
    labels = torch.tensor([CLASSES[::-1].index(label) for label in classify(NEW)])
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimiser.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimiser.step()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path_factory.getbasetemp() / "bert")
    return str(tmp_path_factory.getbasetemp() / "bert")


def test_a_hugging_face_pipeline(tiny_bert, tmp_path):
    import transformers

    pipeline = transformers.pipeline("text-classification", tiny_bert, device="cpu")
    fast = ev.accelerate(pipeline, calibration=TEXTS, answers=tmp_path / "answers.db", **BUDGET)
    texts = [*NEW[:99], "bank " * 99, ""]  # The pipeline itself fails on the long one.
    best = pipeline(texts, truncation=True)
    assert_imitates(fast, texts, [entry["label"] for entry in best])
    assert_allclose(fast.predict_proba(texts).max(axis=1), [e["score"] for e in best], atol=1e-5)
    assert_array_equal(stage_of(fast).texts[0].pieces.codes, named_embeddings(tiny_bert).codes)
    fast.save(tmp_path / "text.ev", allow_skops=True)
    loaded = ev.load(tmp_path / "text.ev", original=pipeline)
    assert_array_equal(loaded.predict(texts), fast.predict(texts))
    assert_array_equal(ev.online(loaded, **BUDGET).predict(texts), [e["label"] for e in best])
    with pytest.raises(TypeError, match="Pass a budget"):
        ev.accelerate(pipeline)
    pipeline.model.classifier.bias.data += 1
    with pytest.raises(ValueError, match="another model"):
        ev.accelerate(pipeline, calibration=TEXTS, answers=tmp_path / "answers.db", **BUDGET)


def test_passed_texts_are_sorted_before_they_are_cut_into_batches(tiny_bert):
    import transformers

    pipeline = transformers.pipeline("text-classification", tiny_bert, device="cpu")
    fast = ev.accelerate(pipeline, calibration=TEXTS, batch_size=2, **BUDGET)
    widths = []
    pipeline.model.register_forward_pre_hook(
        lambda _, __, named: widths.append(named["input_ids"].shape[1]), with_kwargs=True
    )
    fast.predict(["ж", "ж " * 9, "я", "я " * 9])
    assert widths == [3, 11]  # Two tokens mark a text's ends.


class SetFitLike:
    def __init__(self, body, head):
        self.model_body, self.model_head = body, head

    def predict(self, texts):
        return self.model_head.predict(self.model_body.encode(texts))


def own_encoder():
    """As much of a SentenceTransformer as earlyvote relies on, for where that is not installed."""
    torch = pytest.importorskip("torch")

    class Encoder(torch.nn.Sequential):
        tokenizer = type(
            "Tokenizer", (), {"get_vocab": lambda _: {w: i for i, w in enumerate(WORDS)}}
        )()

        def encode(self, texts):
            rows = [[*map(WORDS.index, re.findall(r"\w+", text.lower()))] for text in texts]
            return self(torch.tensor(rows)).detach().numpy()

    torch.manual_seed(0)
    return Encoder(torch.nn.EmbeddingBag(len(WORDS), 16))


@pytest.mark.parametrize("form", ["pair", "pipeline", "SetFit", "SentenceTransformer"])
def test_an_encoder_with_a_head(form, request, tmp_path):
    encoder = own_encoder()
    if form == "SentenceTransformer":
        library = pytest.importorskip("sentence_transformers")
        encoder = library.SentenceTransformer(request.getfixturevalue("tiny_bert"), device="cpu")
    head = LogisticRegression(C=10, max_iter=500).fit(encoder.encode(NEW), classify(NEW))
    model = {
        "pipeline": make_pipeline(FunctionTransformer(encoder.encode), head),
        "SetFit": SetFitLike(encoder, head),
    }.get(form, (encoder, head))
    fast, labels = (
        ev.accelerate(model, calibration=TEXTS, **BUDGET),
        head.predict(encoder.encode(NEW)),
    )
    assert stage_of(fast).texts[0].pieces.width == 16
    assert_imitates(fast, pd.Series(NEW), labels)
    assert fast.audit(NEW, original=model).disagreement == np.mean(fast.predict(NEW) != labels)
    fast.save(tmp_path / "text.ev", allow_skops=True)
    assert_array_equal(
        ev.load(tmp_path / "text.ev", original=model).predict(NEW), fast.predict(NEW)
    )
    assert_array_equal(ev.online(model, **BUDGET).predict(np.array(NEW)), labels)
