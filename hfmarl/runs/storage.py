"""Files that are either whole or absent, and that prove they are whole when read."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hfmarl.errors import UserError

FORMAT = 1
LOCK = ".lock"
PARTIAL_SUFFIX = ".partial"


class DamagedFileError(UserError):
    pass


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        path.parent.mkdir(exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        if os.name == "posix":
            folder = os.open(path.parent, os.O_RDONLY)
            os.fsync(folder)
            os.close(folder)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise UserError(f"Cannot write {path}: {error.strerror}. What was saved before is intact.") from None


@contextlib.contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Be the only process that writes in a folder."""
    lock = FileLock(folder / LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is working on {folder}. Wait for it, or stop it.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def require_known_format(details: Mapping[str, Any], path: Path) -> None:
    if details["format"] > FORMAT:
        raise UserError(f"{path} has format {details['format']}, and this hfmarl reads up to {FORMAT}. Upgrade hfmarl.")


def write_json(path: Path, details: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **details}, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        details = json.loads(path.read_bytes())
        require_known_format(details, path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged or unreadable ({error}).") from None
    return details


def _checksum(tensors: Mapping[str, Tensor], details: str) -> str:
    digest = hashlib.sha256(details.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], details: Mapping[str, Any]) -> None:
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    text = json.dumps({"format": FORMAT, **details})
    write_atomically(path, safetensors.torch.save(copies, {"details": text, "sha256": _checksum(copies, text)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, framework="pt") as file:
            metadata, names = file.metadata(), file.keys()
            tensors = {name: file.get_tensor(name).to(torch.get_default_device(), copy=True) for name in names}
        details = json.loads(metadata["details"])
        require_known_format(details, path)
        if metadata["sha256"] != _checksum(tensors, metadata["details"]):
            raise ValueError("its checksum does not match")
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged or unreadable ({error}).") from None
    return tensors, details
