"""Records: nested dictionaries of plain values and numeric arrays, stored without pickles."""

import io
import json
from typing import Any

import numpy as np

type Record = dict[str, Any]

_ARRAY_KEY = "__array__"


def pack(record: Record) -> bytes:
    """Return an ``.npz`` archive: the record's tree as JSON, and one member for each array.

    Keys are text. Tuples come back as lists, and NumPy scalars as Python ones.
    """
    arrays: dict[str, Any] = {}

    def set_aside(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"A {type(value).__name__} cannot be stored.")
        member = f"array_{len(arrays)}"
        arrays[member] = value
        return {_ARRAY_KEY: member}

    tree = json.dumps(record, default=set_aside).encode()
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, tree=np.frombuffer(tree, np.uint8), **arrays)
    return buffer.getvalue()


def unpack(packed: bytes) -> Record:
    """Invert :func:`pack`."""
    with np.load(io.BytesIO(packed), allow_pickle=False) as archive:
        return json.loads(
            archive["tree"].tobytes(),
            object_hook=lambda node: archive[node[_ARRAY_KEY]] if _ARRAY_KEY in node else node,
        )
