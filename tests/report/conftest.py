import pytest

from earlyvote.report import timing


@pytest.fixture(autouse=True, scope="package")
def _quick_timing():
    """No test reads a time, so one call of each setting will do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "_TURN_SECONDS", 1e-12)
        patch.setattr(timing, "_ROUNDS", 1)
        yield
