"""Training rows that may be too many to copy, and may be spread over the ranks of ``torch.distributed``."""

import io
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from .reading import as_tensor

Value = TypeVar("Value")


class Table:
    """With ``shared``, this rank holds ``X`` and ``y``, and the table is all ranks' rows in their order."""

    def __init__(self, X: np.ndarray, y: np.ndarray, device: torch.device, shared: bool = False) -> None:
        if shared and not distributed.is_initialized():
            raise ValueError("distributed=True needs torch.distributed.init_process_group() first, as under torchrun.")
        self.X, self.y, self.device, self.shared = X, y, device, shared
        shapes: list[Any] = [(len(X), X.shape[1:], y.shape[1:])] * (distributed.get_world_size() if shared else 1)
        if shared:
            with self._on_own_gpu():
                distributed.all_gather_object(shapes, shapes[0])
        if len({shape[1:] for shape in shapes}) > 1:
            raise ValueError(f"Every rank must have the same columns and targets; found rows and shapes {shapes}.")
        counts = [shape[0] for shape in shapes]
        self.count, self._first = sum(counts), sum(counts[: distributed.get_rank() if shared else 0])

    def sample(self, most: int | None, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Random rows in their order, the same however the table is spread. All of them if ``most`` is None."""
        if most is None or most >= self.count:
            numbers = np.arange(self.count)
        else:
            numbers = np.sort(np.random.default_rng(seed).choice(self.count, most, replace=False))
        own = np.flatnonzero((numbers >= self._first) & (numbers < self._first + len(self.X)))

        def gathered(part: Tensor) -> Tensor:
            whole = part.new_zeros(len(numbers), *part.shape[1:])
            whole[own] = part
            return self.total(whole)

        x, y = self._read(numbers[own] - self._first)
        return gathered(x), gathered(y)

    def runs(self, length: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's rows."""
        return (self._read(slice(start, start + length)) for start in range(0, len(self.X), length))

    def mean_target(self) -> Tensor:
        return self.total(as_tensor(self.y.sum(0, dtype=np.float64)).to(self.device)) / self.count

    def total(self, values: Tensor) -> Tensor:
        """The sum over the ranks. It may overwrite ``values``."""
        if not self.shared:
            return values
        # NCCL carries only CUDA tensors, whatever device the estimator computes on.
        carried = [entry.partition(":")[0] for entry in distributed.get_backend_config().split(",")]
        sent = values if values.device.type in carried else values.to(carried[0])
        distributed.all_reduce(sent)
        return sent.to(values.device)

    def agreed(self, decide: Callable[[], Value]) -> Value:
        """What the first rank decides, since another machine might round differently. Its error goes to all."""
        if not self.shared:
            return decide()
        message: list[Any] = [None]
        if distributed.get_rank() == 0:
            try:
                outcome: Any = decide()
            except Exception as error:
                outcome = error
            torch.save(outcome, written := io.BytesIO())
            message = [written.getvalue()]
        with self._on_own_gpu():
            distributed.broadcast_object_list(message)
        # A plain pickle would put every rank's tensors on the first rank's GPU.
        outcome = torch.load(io.BytesIO(message[0]), map_location=self.device, weights_only=False)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _on_own_gpu(self) -> torch.cuda.device:
        """NCCL sends objects through the current GPU, which for every rank is the first unless the user has set it."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def _read(self, rows: Any) -> tuple[Tensor, Tensor]:
        x, y = (as_tensor(values[rows]).to(self.device, torch.float64) for values in (self.X, self.y))
        return x, y
