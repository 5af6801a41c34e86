import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import earlyvote as ev
from tests.helpers import majority

torch = pytest.importorskip("torch")
nn = torch.nn
CLASSES = ["cat", "ant", "bee"]
X = np.random.default_rng(0).normal(size=(400, 1, 4, 4))


@pytest.fixture(params=["cpu", "cuda"])
def nets(request):
    """Noisy copies of one network, left in training mode. Doubles keep batches from mattering."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(12, 3)
    nets = [copy.deepcopy(nn.Sequential(*layers)).double() for _ in range(20)]
    for net in nets:
        net[4].weight.data += 0.1 * torch.randn(3, 12)
    return [net.to(request.param) for net in nets]


def as_function(net):
    net = copy.deepcopy(net).cpu().eval()
    return lambda rows: net(torch.tensor(rows)).detach().numpy()


def test_huge_weights_do_not_stop_a_vote(nets):
    """The rule's tables mark "never" with 2**31 - 1, which these tallies pass at once."""
    weights = np.linspace(3e9, 2e9, len(nets))
    for net in nets[:3]:  # The heaviest members dissent.
        net[4].weight.data *= -1
    answers = np.take(CLASSES, [as_function(net)(X).argmax(axis=1) for net in nets])
    fast = ev.accelerate(nets, classes=CLASSES, weights=weights, check_every=1)
    assert_array_equal(fast.predict(X), majority(answers, CLASSES, weights))


def test_the_exact_rule_is_the_full_vote(nets):
    logits = np.array([as_function(net)(X) for net in nets])
    hard = ev.accelerate(nn.ModuleList(nets), classes=CLASSES, confidence=1.0)
    expected = majority(np.take(CLASSES, logits.argmax(axis=2)), CLASSES)
    for rows in (X, torch.tensor(X), X[::-1].copy()[::-1], list(torch.tensor(X))):
        assert_array_equal(hard.predict(rows), expected)
    assert_array_equal(pickle.loads(pickle.dumps(hard)).predict(X), expected)
    assert hard.predict(X[:0]).shape == (0,)
    soft = ev.accelerate(nets, classes=CLASSES, confidence=1.0, voting="soft", outputs="logits")
    mean = torch.tensor(logits).softmax(2).mean(0).numpy()
    assert_allclose(soft.predict_proba(X), mean)
    assert_array_equal(soft.predict(X), np.take(CLASSES, mean.argmax(axis=1)))


@pytest.mark.parametrize(
    "options",
    [
        {"confidence": 0.99},
        {"confidence": 0.99, "check_every": 1},
        {"confidence": 0.99, "check_every": 3, "max_voted_classes": 2},
        {"voting": "soft", "outputs": "logits", "confidence": 0.7},
        {"weights": np.arange(20) / 10},
    ],
    ids=str,
)
def test_the_rule_on_the_device_is_the_rule_on_the_host(nets, options):
    ours = ev.accelerate(nets, classes=CLASSES, batch_size=16, **options).decide(X)
    host = ev.accelerate(list(map(as_function, nets)), classes=CLASSES, **options).decide(X)
    assert_array_equal(ours.labels, host.labels)
    assert_array_equal(ours.n_members, host.n_members)
    assert_allclose(ours.votes, host.votes)
    assert ours.n_members.min() < 20


def flags(nets):
    return [part.training for net in nets for part in net.modules()]


def test_modes_are_set_and_given_back_even_under_threads_and_errors(nets):
    nets[0][1].eval()
    nets[1].eval()
    nets[2].eval()[2].train()
    before, seen = flags(nets), []
    for net in nets:
        net[2].register_forward_pre_hook(
            lambda m, x: seen.append((m.training, torch.is_inference_mode_enabled(), len(x[0])))
        )
    fast = ev.accelerate(nets, classes=CLASSES, batch_size=50)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fast.predict, [X, X[:9]] * 4))
    assert {entry[:2] for entry in seen} == {(False, True)}
    assert max(entry[2] for entry in seen) == 50
    with pytest.raises(RuntimeError, match=r"Member \d+ \(Sequential\) raised"):
        fast.predict(X[:, 0, 0])
    assert flags(nets) == before


def test_the_host_waits_once_per_check(nets):
    waits = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in {"cpu", "item", "tolist", "nonzero", "__bool__", "__int__"}:
                waits.append(function.__name__)
            return function(*args, **(kwargs or {}))

    for check_every in ("auto", 5):
        fast = ev.accelerate(
            nets, classes=CLASSES, confidence=0.99, check_every=check_every, batch_size=64
        )
        waits.clear()
        with Watch():
            fast.decide(X)
        assert 1 < len(waits) <= len(fast.rule_.checks) + 1  # The last brings the results.


class Gives(nn.Module):
    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, rows):
        return self.answer(rows)


def test_labels_token_ids_and_dictionaries():
    members = [Gives(lambda rows: rows["ids"][:, 0] << 1)] * 3
    fast = ev.accelerate(members, classes=[4, 2])
    assert fast.predict({"ids": np.array([[1], [2]])}).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("answer", "options", "message"),
    [
        (lambda x: x[:, 0, 0, 0], {}, "unknown label"),
        (lambda x: x[:, 0, 0], {}, r"shape \(400, 4\)"),
        (lambda x: x[:, 0, 0, :3].log(), {}, "NaN"),
        (lambda x: x[:, 0, 0, :3].log(), {"voting": "soft", "outputs": "logits"}, "NaN"),
        (lambda x: x[:, 0, 0, :3], {"voting": "soft"}, 'outputs="logits"'),
        (lambda x: (x, x), {}, "a tuple, not a tensor"),
    ],
)
def test_a_faulty_module_is_named(answer, options, message):
    members = [Gives(lambda x: x[:, 0, 0, :3].softmax(1)), Gives(answer)]
    with pytest.raises(RuntimeError, match=rf"Member 1 \(Gives\).*{message}"):
        ev.accelerate(members, classes=[0, 1, 2], **options).predict(X)


def test_modules_among_other_members(nets):
    functions, before = list(map(as_function, nets)), flags(nets)
    fast = ev.accelerate([*nets[:10], *functions[10:]], classes=CLASSES)
    expected = ev.accelerate(functions, classes=CLASSES, confidence=1.0).predict(X)
    assert_array_equal(fast.predict(X), expected)
    assert (fast.rule_.kind, flags(nets)) == ("exact", before)


def test_members_on_different_devices_are_refused():
    fast = ev.accelerate([nn.Linear(2, 2), nn.Linear(2, 2, device="meta")], classes=[0, 1])
    with pytest.raises(ValueError, match=r"different devices \(cpu, meta\)"):
        fast.predict([[0.0, 1.0]])


def test_a_shared_frozen_backbone_stays_frozen():
    backbone = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    members = [nn.Sequential(backbone, nn.Linear(2, 3)) for _ in range(3)]
    backbone.eval()
    before = flags(members)
    ev.accelerate(members, classes=CLASSES).predict([[0.0, 1.0]])
    assert flags(members) == before


def test_mixed_frames_work_and_integers_get_a_hint():
    fast = ev.accelerate([nn.Linear(2, 3)], classes=CLASSES)
    frame = pd.DataFrame({"size": [0.5, -9.0], "flag": [True, False]})
    assert_array_equal(fast.predict_proba(frame), fast.predict_proba([[0.5, 1], [-9, 0]]))
    with pytest.raises(RuntimeError, match="int64: pass floats"):
        fast.predict([[1, 2]])


@pytest.mark.parametrize("voting", ["hard", "soft"])
def test_a_decision_threshold(nets, voting):
    nets = [nn.Sequential(net, nn.Linear(3, 2).double().to(net[4].weight.device)) for net in nets]
    logits = torch.tensor(np.array([as_function(net)(X) for net in nets]))
    shares = (logits.softmax(2)[..., 1] if voting == "soft" else logits.argmax(2).double()).mean(0)
    threshold = float(shares.mean())
    options = {"voting": voting, "outputs": "logits", "decision_threshold": threshold}
    fast = ev.accelerate(nets, classes=["no", "yes"], confidence=1.0, **options)
    assert_array_equal(fast.predict(X), np.where(shares >= threshold, "yes", "no"))
