import os
import stat

import pytest

from earlyvote.support.atomic import replacing


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such permissions.")
def test_a_private_files_draft_is_private_from_the_start(tmp_path):
    (path := tmp_path / "answers.csv").touch(0o600)
    with replacing(path) as file:
        assert {stat.S_IMODE(own.stat().st_mode) for own in tmp_path.iterdir()} == {0o600}
        file.write(b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)
