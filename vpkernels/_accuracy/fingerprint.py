"""Knowing a model's weights by their values, since fused optimisers and `.data` move no counter."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._compat import has_storage, has_values, versions_of

_SAMPLED = 8  # values of each tensor
_FAR = 0.3  # a tensor's change, over the sum of its two sizes
_LEAST_SIZE = 0.1  # of the typical value: a bias that starts at 0 does not leap at every step


def _few_values(tensor: Tensor) -> Tensor:
    """A view of some of its values, spread over its memory."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in sizes)
    count = min(span, _SAMPLED)
    return tensor.detach().as_strided((count,), ((span - 1) // max(count - 1, 1),))


def _in_place(view: Tensor) -> np.ndarray:
    """The view's bytes where they lie. `Tensor.numpy` would forbid resizing the user's tensor."""
    return np.from_dlpack(view.unsqueeze(1).view(torch.uint8))


def _is_readable(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_complex())
    return (
        not nn.parameter.is_lazy(tensor) and is_dense and has_values(tensor) and tensor.numel() > 0
    )


class Fingerprint:
    """A few values of each of a model's tensors, beside its version counter and its precision.

    An accelerator is not waited for, so a change that moves no counter shows there one look late.
    """

    def __init__(self, net: nn.Module) -> None:
        self.tensors = [t for t in (*net.parameters(), *net.buffers()) if _is_readable(t)]
        self.counted = [t for t in self.tensors if not t.is_inference()]
        self.stored = [t for t in self.tensors if has_storage(t)]
        self._bind()
        self.versions, self.values = versions_of(self.counted), self._read()
        self.on_the_way: tuple[Tensor, Any] | None = None  # from a GPU, with its event

    def _bind(self) -> None:
        self.addresses = [tensor.data_ptr() for tensor in self.stored]
        self.views = [_few_values(tensor) for tensor in self.tensors]
        self.dtypes = sorted({str(tensor.dtype) for tensor in self.tensors})
        self.is_on_host = all(tensor.is_cpu for tensor in self.tensors)
        self.is_on_one_gpu = {t.device.type for t in self.tensors} == {"cuda"}
        self.is_on_one_gpu &= len({tensor.device for tensor in self.tensors}) == 1
        self.starts = np.cumsum([0, *map(len, self.views)])[:-1]
        is_plain = self.is_on_host and all(type(view) is Tensor for view in self.views)
        is_plain = is_plain and len(self.stored) == len(self.tensors)
        self.arrays = [_in_place(view) for view in self.views] if is_plain else None
        self.last_bytes: list[bytes] | None = None

    def _read(self) -> np.ndarray:
        views = self.views if self.is_on_host else [view.cpu() for view in self.views]
        return torch.cat(views).float().numpy() if views else np.zeros(0, np.float32)

    def _read_on_host(self) -> np.ndarray:
        """Comparing bytes takes a tenth of the time of reading the values, so it comes first."""
        if self.arrays is None:
            return self._read()
        before, self.last_bytes = self.last_bytes, [array.tobytes() for array in self.arrays]
        return self.values if before == self.last_bytes else self._read()

    def _read_without_waiting(self) -> np.ndarray:
        """The values that the last look sent for, if they have arrived."""
        values = self.values
        if self.on_the_way is not None:
            if not self.on_the_way[1].query():
                return values
            values = self.on_the_way[0].numpy()
        sent, event = torch.cat(self.views).float(), torch.cuda.Event()
        self.on_the_way = sent.to("cpu", non_blocking=True), event
        event.record(torch.cuda.current_stream(sent.device))
        return values

    def has_changed(self) -> bool:
        """Since the last look."""
        versions, dtypes = versions_of(self.counted), self.dtypes
        has_moved = self.addresses != [tensor.data_ptr() for tensor in self.stored]
        if has_moved:
            self._bind()
        if self.is_on_host:
            values = self._read_on_host()
        else:  # other accelerators than CUDA's have only their counters and the periodic draws
            values = self._read_without_waiting() if self.is_on_one_gpu else self.values
        is_same = versions == self.versions and values.tobytes() == self.values.tobytes()
        self.versions, self.values = versions, values
        return has_moved or not is_same or dtypes != self.dtypes

    def is_far_from(self, values: np.ndarray) -> bool:
        """Whether some tensor has moved by much of its size since it had these values."""
        if values.shape != self.values.shape or not len(values):
            return values.shape != self.values.shape
        with np.errstate(all="ignore"):
            squares = np.square([self.values - values, self.values, values], dtype=np.float64)
            moved, now, then = np.sqrt(np.add.reduceat(squares, self.starts, axis=1))
            median = np.sort(squares[1])[len(values) // 2]  # np.median takes five times as long
            least = _LEAST_SIZE * np.sqrt(_SAMPLED * median)
            return bool((moved > _FAR * (now + then + least)).any())

    def digest(self) -> list:
        """Plain data by which a stored verdict is known to be for these weights."""
        self._bind()
        return [zlib.crc32(self._read().tobytes()), self.dtypes]
