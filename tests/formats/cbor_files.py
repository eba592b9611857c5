"""For the tests of the two formats that have a CBOR index: an encoder, and the stored answers."""

import hashlib
import json
import struct
from pathlib import Path

import ptfile


def cbor(value):
    def head(major, number):
        if number < 24:
            return bytes([major << 5 | number])
        return bytes([major << 5 | 27]) + number.to_bytes(8, "big")

    if value is None or isinstance(value, bool):
        return {False: b"\xf4", True: b"\xf5", None: b"\xf6"}[value]
    if isinstance(value, int):
        return head(0, value) if value >= 0 else head(1, -1 - value)
    if isinstance(value, float):
        return b"\xfb" + struct.pack(">d", value)
    if isinstance(value, str):
        return head(3, len(value.encode())) + value.encode()
    if isinstance(value, bytes):
        return head(2, len(value)) + value
    if isinstance(value, dict):
        return head(5, len(value)) + b"".join(cbor(k) + cbor(v) for k, v in value.items())
    return head(4, len(value)) + b"".join(map(cbor, value))


def found_and_expected(path):
    """Each tensor's dtype, shape and hash: as ptfile reads them, and as the fixture's maker did."""
    expected = json.loads(Path(f"{path}.expected.json").read_text())["tensors"]
    with ptfile.open(path) as checkpoint:
        found = {
            name: (t.dtype.name, list(t.shape), hashlib.sha256(t.to_dense().tobytes()).hexdigest())
            for name, t in checkpoint.items()
        }
    return found, {name: (e["dtype"], e["shape"], e["sha256"]) for name, e in expected.items()}
