"""Messages as bytes: a JSON header and named arrays in one safetensors blob. Nothing received is trusted."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError
from torch import Tensor

import hfmarl
from hfmarl.errors import RefusedMessageError

PROTOCOL = 2
# Far above any honest value, and far enough below overflow that sums and squares of it stay finite.
LARGEST_VALUE = 1e12
Arrays = Mapping[str, "np.ndarray[Any, Any]"]
HeaderT = TypeVar("HeaderT", bound="Header")


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def encode(federation: str, header: Header, arrays: Mapping[str, Any] | None = None) -> bytes:
    envelope = {"protocol": PROTOCOL, "version": hfmarl.__version__, "federation": federation}
    text = json.dumps({**envelope, "header": header.model_dump(mode="json")})
    parts = {name: np.asarray(array, order="C") for name, array in (arrays or {}).items()}
    return safetensors.numpy.save({**parts, "": np.frombuffer(text.encode(), np.uint8)})


def decode(federation: str, payload: bytes, kind: type[HeaderT]) -> tuple[HeaderT, Arrays]:
    try:
        arrays = safetensors.numpy.load(payload)
        envelope = json.loads(arrays.pop("").tobytes())
        if envelope["protocol"] != PROTOCOL:
            raise RefusedMessageError(
                f"The other side runs hfmarl {envelope['version']!s:.20}, which speaks another protocol than this "
                f"member's {hfmarl.__version__}. Install the same release on both."
            )
        if envelope["federation"] != federation:
            raise RefusedMessageError("The message is from another federation. Use bundles from one `deploy init`.")
        return kind.model_validate(envelope["header"]), arrays
    except (SafetensorError, ValidationError, ValueError, KeyError, TypeError, RecursionError, AttributeError):
        raise RefusedMessageError("The message is malformed.") from None


def checked(
    arrays: Arrays, shapes: Mapping[str, tuple[int, ...]], dtype: type = np.float32, prefix: str = ""
) -> dict[str, Tensor]:
    """The arrays named in `shapes` as tensors, once each has its shape and type and holds only sane numbers."""
    for name, shape in shapes.items():
        array = arrays.get(prefix + name)
        if array is None or array.shape != shape or array.dtype != dtype or not (abs(array) < LARGEST_VALUE).all():
            raise RefusedMessageError(f"The message's {prefix + name!r} is missing, of the wrong size or not finite.")
    return {name: torch.tensor(arrays[prefix + name]) for name in shapes}
