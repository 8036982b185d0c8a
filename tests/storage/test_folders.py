import subprocess
import sys

import pytest

from pymc_calib.storage.folders import check_folder, claim_folder


def claim(path, kind="checkpoint"):
    with claim_folder(path, kind) as folder:
        return folder


def test_a_folder_is_made_and_can_be_claimed_again(tmp_path):
    check_folder(claim(tmp_path / "a" / "b"), "checkpoint")
    assert claim(str(tmp_path / "a" / "b")) == tmp_path / "a" / "b"


def test_a_file_and_a_folder_of_another_format_are_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ValueError, match="is a file"):
        claim(tmp_path / "file")
    with pytest.raises(ValueError, match="not in pymc_calib's 'checkpoint' format"):
        claim(claim(tmp_path / "runs", "ensemble runs"))


def test_what_a_kill_left_of_the_first_write_does_not_count_as_other_files(tmp_path):
    (tmp_path / "pymc_calib.lock").touch()
    (tmp_path / "pymc_calib.json.partial").write_text('{"form')
    check_folder(claim(tmp_path), "checkpoint")


def test_a_claim_keeps_out_this_process_and_others(tmp_path):
    script = "import sys; from pymc_calib.storage.folders import *\nwith claim_folder(*sys.argv[1:]): pass"
    with claim_folder(tmp_path, "checkpoint"):
        with pytest.raises(ValueError, match="another run in this process"):
            claim(tmp_path)
        other = subprocess.run(
            [sys.executable, "-c", script, tmp_path, "checkpoint"], capture_output=True, text=True
        )
    assert "in use by another process" in other.stderr
