import errno
import os

import pytest

from pymc_calib.storage.files import write_atomically


def test_a_failed_write_leaves_the_old_content_and_no_litter(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "state", b"old")
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "state", b"new")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"state": b"old"}
