"""The file: a zip archive of ``model.json`` and NumPy arrays, each under a checksum."""

import io
import json
import math
import os
import stat
import uuid
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from .encoding import Decoder, Encoder, UnknownClassError

FORMAT = "torch_invariant"
FORMAT_VERSION = 1


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a whole model to a file, with its training data, its group and its priors.

    The file is replaced in one step, so an interrupted save leaves the old one as it was. It keeps its permissions.

    Args:
        model: an estimator, a GPyTorch model or a kernel.
        path: the file to write. Its folder must exist.

    >>> import tempfile
    >>> from torch_invariant import KernelRidge, groups
    >>> model = KernelRidge(groups.SignFlips(1)).fit([[0], [1], [2], [3]], [0, 1, 4, 9])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(model, f"{folder}/model.zip")
    ...     loaded = load(f"{folder}/model.zip")
    >>> np.allclose(loaded.predict([[1.5]]), model.predict([[1.5]]))
    True
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError("The model comes first: save(model, path).")
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {os.fspath(path)!r}: its folder does not exist. Create it first.")
    encoder = Encoder()
    tree = encoder.encode(model, type(model).__name__)
    header = {"format": FORMAT, "version": FORMAT_VERSION, "arrays": len(encoder.arrays), "model": tree}
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    # The file holds training data, so the draft is never open to more users than the file that it replaces.
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o666 if mode is None else mode)) as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("model.json", json.dumps(header))
                for number, array in enumerate(encoder.arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            draft.chmod(mode)  # the umask may have narrowed it
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], classes: Iterable[type] = ()) -> Any:
    """Read a model that ``save`` wrote.

    Loading never runs code from the file, and never imports a module that the file names.

    Args:
        path: the file to read.
        classes: your own kernel or model classes, if the saved model has any.

    Returns:
        The estimator, model or kernel, on the CPU.

    Raises:
        ValueError: if the file is damaged, has a newer format, or holds an unknown class that is not in ``classes``.
    """
    name = os.fspath(path)
    with open(path, "rb") as file:
        try:
            header, arrays = _read_archive(file)
            if header["version"] <= FORMAT_VERSION:
                with torch.inference_mode(False):
                    return Decoder(arrays, classes).decode(header["model"])
        except UnknownClassError as error:
            raise ValueError(
                f"{name!r} holds a {error}, a class that this library does not know. Pass it in, as "
                f"load(path, classes=[{error}])."
            ) from None
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # damage can surface as almost any error of zipfile, json or NumPy
            raise ValueError(
                f"{name!r} is damaged, or was not written by torch_invariant.save ({error}). Restore it from a copy, "
                "or fit and save the model again."
            ) from error
    raise ValueError(
        f"{name!r} has format version {header['version']}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade torch_invariant."
    )


def _read_archive(file: BinaryIO) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The header, and the arrays if we know the version. They take no more memory than the file has bytes."""
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > os.fstat(file.fileno()).st_size:
            raise ValueError("it unpacks to more than its own size, and a saved model is not compressed")
        header = json.loads(archive.read("model.json"))
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}")
        count = header["arrays"] if header["version"] <= FORMAT_VERSION else 0
        return header, [_read_array(archive.read(f"{number}.npy")) for number in range(count)]


def _read_array(content: bytes) -> np.ndarray:
    try:
        return np.load(io.BytesIO(content), allow_pickle=False)
    except MemoryError as error:  # NumPy reserves what the array's header claims, before it reads any of it
        if math.prod(getattr(error, "shape", ())) > len(content):
            raise ValueError("an array claims more entries than it holds") from None
        raise
