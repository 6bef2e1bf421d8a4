"""Runs NumPy code on torch tensors, so that the exporter can record it. The functions themselves are torch's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch._numpy as torch_numpy  # not public, but the only complete NumPy interface to tensors
from torch.utils._pytree import tree_map


class UntraceableError(Exception):
    """The code does something that a graph cannot hold."""


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for an array whose values only the graph's user will know. All its floats are float32."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.float() if tensor.dtype == torch.float64 else tensor

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if method != "__call__":
            raise UntraceableError(f"np.{ufunc.__name__}.{method} has no form in a graph")
        # ONNX has no arithmetic on truth values or on mixed types, and the exporter does not always convert them.
        tensors = [x.tensor if isinstance(x, Traced) else torch.tensor(np.array(x)) for x in inputs]
        kind = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
        if kind == torch.bool:
            ufunc = _ON_TRUTH_VALUES.get(ufunc, ufunc)
        inputs = tuple(Traced(tensor.to(torch.float32 if kind.is_floating_point else kind)) for tensor in tensors)
        result = _call(_SPELLED_OUT.get(ufunc) or _find(torch_numpy, ufunc.__name__), inputs, options)
        if out:
            out[0][...] = result
        return out[0] if out else result

    def __array_function__(self, function: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        module = torch_numpy.linalg if function.__module__.endswith("linalg") else torch_numpy
        return _call(_find(module, function.__name__), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = _find(_unwrap(self), name)
        return (lambda *args, **kwargs: _call(found, args, kwargs)) if callable(found) else _wrap(found)

    def __getitem__(self, index: Any) -> Any:
        return _call(torch_numpy.ndarray.__getitem__, (self, index), {})

    def __setitem__(self, index: Any, values: Any) -> None:
        _call(torch_numpy.ndarray.__setitem__, (self, index, values), {})

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise UntraceableError("it puts sensed values into a plain array: use np.concatenate, np.stack or np.where")

    def __bool__(self) -> bool:
        raise UntraceableError("it decides in Python by a sensed value: use np.where")

    __float__ = __index__ = __bool__


_ON_TRUTH_VALUES: dict[np.ufunc, np.ufunc] = {
    np.add: np.logical_or,
    np.maximum: np.logical_or,
    np.multiply: np.logical_and,
    np.minimum: np.logical_and,
}
# onnxruntime has no operator for these.
_SPELLED_OUT: dict[np.ufunc, Callable] = {
    np.hypot: lambda x, y: (x * x + y * y) ** 0.5,
    np.vecdot: lambda x, y: (x * y).sum(-1),
    np.expm1: lambda x: _find(torch_numpy, "exp")(x) - 1,
}


def as_tensor(values: Any) -> torch.Tensor:
    """A traced or a plain array, as floats."""
    return (values.tensor if isinstance(values, Traced) else torch.tensor(np.array(values))).float()


def _find(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise UntraceableError(f"NumPy's {name} has no form in a graph") from None


def _call(function: Callable, args: Any, kwargs: Any) -> Any:
    return tree_map(_wrap, function(*tree_map(_unwrap, args), **tree_map(_unwrap, kwargs)))


def _unwrap(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = Traced(torch.tensor(np.array(value)))
    return torch_numpy.ndarray(value.tensor) if isinstance(value, Traced) else value


def _wrap(value: Any) -> Any:
    return Traced(value.tensor) if isinstance(value, torch_numpy.ndarray) else value
