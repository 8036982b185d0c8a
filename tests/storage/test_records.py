import time

import numpy as np
import pytest

from pymc_calib.storage.records import pack, unpack


def test_a_record_comes_back_to_the_bit():
    record = {
        "huge": 2**127 + 1,
        "floats": [0.1 + 0.2, 5e-324, -np.inf, np.nan],
        "nested": {
            "σ": None,
            "flag": True,
            "arrays": [np.arange(6, dtype="int8").reshape(2, 3).T, np.array(1.5)],
        },
    }
    restored = unpack(pack(record))
    np.testing.assert_equal(restored, record)
    assert restored["nested"]["arrays"][0].dtype == np.int8


def test_the_bytes_do_not_depend_on_the_time(monkeypatch):
    first = pack({"x": np.arange(3)})
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert pack({"x": np.arange(3)}) == first


@pytest.mark.parametrize("value", [object(), np.array([None]), {1, 2}])
def test_what_would_need_a_pickle_is_refused(value):
    with pytest.raises((TypeError, ValueError)):
        pack({"value": value})
