"""Shortcuts through Triton's front end, where its interpreter would otherwise spend most of its time.

Each takes only what needs no promotion of types, and leaves everything else to Triton.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from jaxkern.runtime.interpreter_builder import Values, numpy_type

Patches: TypeAlias = dict[tuple[Any, str], Any]

_INTEGERS = ("int32", "int64", "uint32")
_NUMBERS = (*_INTEGERS, "fp32")
_BITS = (*_INTEGERS, "int1")

# The function, and the types that it serves. Triton's integer division rounds towards zero.
_ARITHMETIC: Mapping[str, tuple[Callable[[Values, Values], Values], tuple[str, ...]]] = {
    "add": (np.add, _NUMBERS),
    "sub": (np.subtract, _NUMBERS),
    "mul": (np.multiply, _NUMBERS),
    "floordiv": (lambda x, y: (x - np.fmod(x, y)) // y, _INTEGERS),
    "mod": (np.fmod, _INTEGERS),
    "and": (np.bitwise_and, _BITS),
    "or": (np.bitwise_or, _BITS),
    "xor": (np.bitwise_xor, _BITS),
}
_COMPARISONS: Mapping[str, Callable[[Values, Values], Values]] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
}

_initialise, _initialise_block_type = tl.tensor.__init__, tl.block_type.__init__
_block_types: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}
_fields_by_type: dict[tuple[str, tuple[int, ...]], dict[str, Any]] = {}


def _init_block_type(self: Any, element: Any, shape: Any) -> None:
    key = element.name, tuple(map(int, shape))
    if key not in _block_types:
        _initialise_block_type(self, element, shape)
        _block_types[key] = vars(self)
    vars(self).update(_block_types[key])


def _fields(dtype: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    """All that a tensor holds but its values. It depends on the type alone, and takes Triton long to work out."""
    if (fields := _fields_by_type.get((dtype.name, shape))) is None:
        model = object.__new__(tl.tensor)
        _initialise(model, None, tl.block_type(dtype, list(shape)) if shape else dtype)
        fields = _fields_by_type[dtype.name, shape] = vars(model)
    return fields


def _init(self: Any, handle: Any, type: Any) -> None:
    vars(self).update(_fields(type.scalar, tuple(type.shape) if type.is_block() else ()), handle=handle)


def tensor(values: Values, dtype: Any, is_block: bool) -> Any:
    """A scalar's values have the shape `(1,)`."""
    result, handle = object.__new__(tl.tensor), object.__new__(TensorHandle)
    vars(handle).update(data=values, dtype=dtype, attr={})
    vars(result).update(_fields(dtype, values.shape if is_block else ()), handle=handle)
    return result


def _alike(x: Any, y: Any) -> Values | None:
    """The values of `y`, if Triton would compute with it in the type of the tensor `x`."""
    if type(y) is tl.tensor:
        return y.handle.data if y.dtype.name == x.dtype.name else None
    if x.dtype.name == "fp32" and type(y) is float and abs(y) < 2**127:
        return np.array([y], np.float32)
    if x.dtype.name in _NUMBERS and type(y) is int and 0 <= y < 2**31:
        return np.array([y], x.handle.data.dtype)
    return None


def _binary(
    general: Callable[..., Any], function: Callable[[Values, Values], Values], types: tuple[str, ...], dtype: Any = None
) -> Callable[..., Any]:
    def operate(x: Any, y: Any, **keywords: Any) -> Any:
        if x.dtype.name not in types or (other := _alike(x, y)) is None:
            return general(x, y, **keywords)
        is_block = x.type.is_block() or (type(y) is tl.tensor and y.type.is_block())
        return tensor(function(x.handle.data, other), dtype or x.dtype, is_block)

    return operate


def _offset(general: Callable[..., Any]) -> Callable[..., Any]:
    def add(x: Any, y: Any, **keywords: Any) -> Any:
        if not (x.dtype.is_ptr() and type(y) is tl.tensor and y.dtype.name in _INTEGERS):
            return general(x, y, **keywords)
        offsets = np.multiply(y.handle.data, max(1, x.dtype.element_ty.primitive_bitwidth // 8), dtype=np.int64)
        return tensor(x.handle.data + offsets.view(np.uint64), x.dtype, x.type.is_block() or y.type.is_block())

    return add


def _cast(general: Callable[..., Any]) -> Callable[..., Any]:
    def cast(x: Any, dtype: Any, *rest: Any, **keywords: Any) -> Any:
        is_plain = type(x) is tl.tensor and type(dtype) is tl.dtype and not rest and not keywords
        if not (is_plain and x.dtype.name in _INTEGERS and dtype.name in _NUMBERS):
            return general(x, dtype, *rest, **keywords)
        return tensor(x.handle.data.astype(numpy_type(dtype)), dtype, x.type.is_block())

    return cast


def _swapped(function: Callable[[Values, Values], Values]) -> Callable[[Values, Values], Values]:
    return lambda x, y: function(y, x)


def _expand(general: Callable[..., Any]) -> Callable[..., Any]:
    forms = ((slice(None), None), (None, slice(None)))

    def index(x: Any, axes: Any, **keywords: Any) -> Any:
        if len(x.shape) == 1 and axes in forms:
            return tensor(x.handle.data[axes], x.dtype, is_block=True)
        return general(x, axes, **keywords)

    return index


def faster(general: Patches) -> Patches:
    """Replacements for some of the `general` forms of the language, by owner and name."""
    methods = {"__init__": _init, "__getitem__": _expand(general[tl.tensor, "__getitem__"])}
    for name, (function, types) in _ARITHMETIC.items():
        methods[f"__{name}__"] = _binary(general[tl.tensor, f"__{name}__"], function, types)
        methods[f"__r{name}__"] = _binary(general[tl.tensor, f"__r{name}__"], _swapped(function), types)
    for name, function in _COMPARISONS.items():
        methods[f"__{name}__"] = _binary(general[tl.tensor, f"__{name}__"], function, _NUMBERS, tl.int1)
    methods["__add__"] = _offset(methods["__add__"])
    methods["to"] = _cast(general[tl.tensor, "to"])
    return {(tl.tensor, name): method for name, method in methods.items()} | {
        (tl.block_type, "__init__"): _init_block_type,
        (tl, "cast"): _cast(general[tl, "cast"]),
        (tl, "arange"): functools.cache(general[tl, "arange"]),
    }
