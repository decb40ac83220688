"""Checkpoints, and trees of values and tensors in safetensors files, which run no code."""

import hashlib
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from torchcrowd.errors import InputError

TENSOR, ARRAY, DIGEST = "$tensor", "$array", "digest"
LARGEST_STORED = 1e100  # a third of random float64 patterns are larger, and no fitted value is


class Checkpoint:
    """A bundle at `path`, tied to the `inputs` (tensors and plain values) that made it.

    No path, no checkpoint.
    """

    def __init__(self, path: str | Path | None, *inputs: Any) -> None:
        self.path = None if path is None else Path(path)
        digest = hashlib.sha256()
        for part in inputs if self.path else ():
            is_tensor = isinstance(part, Tensor)
            digest.update(part.cpu().numpy().tobytes() if is_tensor else repr(part).encode())
        self.key = digest.hexdigest()

    def load(self) -> Any:
        """What was last saved for these inputs, or None.

        Damage only means that the work is done again.
        """
        with suppress(InputError, FileNotFoundError):
            bundle = self.path and load_bundle(self.path)
            if isinstance(bundle, dict) and bundle.get("key") == self.key:
                return bundle["state"]
        return None

    def save(self, state: Any) -> None:
        if self.path:
            save_bundle({"key": self.key, "state": state}, self.path)


def save_bundle(tree: Any, path: Path) -> None:
    """Write a tree of dicts with text keys, lists, JSON values, tensors and arrays, atomically."""
    tensors: dict[str, Tensor] = {}
    text = json.dumps(split_tensors(tree, tensors))
    # As a second key of the metadata, whose order is random, the digest would make equal bundles
    # differ.
    digest = torch.frombuffer(bytearray.fromhex(digest_of(tensors)), dtype=torch.uint8)
    write_atomically(path, save(tensors | {DIGEST: digest}, metadata={"tree": text}))


def load_bundle(path: Path) -> Any:
    """Read what `save_bundle` wrote; tensors come back on the CPU."""
    try:
        with safe_open(path, framework="pt") as file:
            # Tensors that stayed mapped would stop Windows from replacing the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            digest = tensors.pop(DIGEST).numpy().tobytes().hex() if DIGEST in tensors else None
            check_tensors(tensors, digest)
            return join_tensors(json.loads(file.metadata()["tree"]), tensors)
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged, or was not written by torchcrowd ({error}). Delete it."
        ) from error


def split_tensors(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """`tree` as JSON values, its tensors and numeric arrays moved into `tensors`.

    Tuples become lists.
    """

    def stand_in(value: Any) -> Any:
        name = str(len(tensors))
        if isinstance(value, Tensor):
            tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {TENSOR: name}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            tensors[name] = torch.from_numpy(value.copy(order="C"))
            return {ARRAY: name}
        return value.tolist()

    return json.loads(json.dumps(tree, default=stand_in))


def join_tensors(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """The inverse of `split_tensors`."""

    def restore(node: dict) -> Any:
        if node.keys() == {TENSOR}:
            return tensors[node[TENSOR]]
        return tensors[node[ARRAY]].numpy() if node.keys() == {ARRAY} else node

    return json.loads(json.dumps(tree), object_hook=restore)


def digest_of(tensors: dict[str, Tensor]) -> str:
    """Stored beside the tensors, since safetensors does not notice a change in their values."""
    return hashlib.sha256(save(dict(sorted(tensors.items())))).hexdigest()


def check_tensors(tensors: dict[str, Tensor], digest: str | None) -> None:
    """Raise `ValueError` for damage.

    Release 0.1.0 stored no digest, so there only impossible values show it.
    """
    if digest is None:
        sizes = (values.double().abs() for values in tensors.values())
        sound = all((size.isinf() | (size <= LARGEST_STORED)).all() for size in sizes)
    else:
        sound = digest_of(tensors) == digest
    if not sound:
        raise ValueError("its numbers are not those that were saved")


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever interrupts this, `path` holds its old content or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
