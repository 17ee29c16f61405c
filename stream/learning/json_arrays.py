"""JSON values as byte arrays, the form in which the trainer's state holds what is no array."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray


def encode_json(value: Any) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def decode_json(array: NDArray[np.uint8]) -> Any:
    return json.loads(array.tobytes())
