"""Assembles everything that the compiler reads for one kernel."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxkern.plan.launch import Constant, Constants, Kernel, Symbol

_FOLDER = Path(__file__).parent
_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def translation_unit(kernel: Kernel) -> tuple[str, Mapping[str, str]]:
    """The kernel's source, and its headers by name."""
    generated = {
        "plan.cuh": "\n".join([f"#define KERNEL_NAME {kernel.name}", *_declare("Plan", kernel.constants), ""]),
        "wgmma_instructions.cuh": "".join(
            _wgmma_instruction(element, columns) for element in _PTX_TYPES for columns in sorted(set(kernel.mma_widths))
        ),
    }
    return (_FOLDER / kernel.source).read_text(), {**_headers(), **generated}


@functools.cache
def _headers() -> Mapping[str, str]:
    return {path.name: path.read_text() for path in sorted((_FOLDER / "include").glob("*.cuh"))}


def _declare(name: str, value: Constant) -> Iterator[str]:
    match value:
        case Constants(entries):
            yield f"struct {name} {{"
            for entry in entries:
                yield from (f"  {line}" for line in _declare(*entry))
            yield "};"
        case Symbol(symbol):
            yield f"using {name} = {symbol};"
        case tuple():
            yield f"using {name} = Ints<{', '.join(map(str, value))}>;"
        case bool():
            yield f"static constexpr bool {name} = {str(value).lower()};"
        case int():
            yield f"static constexpr {'int' if abs(value) < 2**31 else 'i64'} {name} = {value};"
        case float():
            yield f"static constexpr float {name} = {value.hex()};"


def _wgmma_instruction(element: str, columns: int) -> str:
    """Both forms of one product: A by descriptor, and A in four registers."""
    count = columns // 2
    ptx_type = _PTX_TYPES[element]
    accumulator = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    accumulate, b, transpose_b, *a = (f"%{count + i}" for i in range(7))
    head = (
        f"{{.reg .pred accumulate; setp.ne.b32 accumulate, {accumulate}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{ptx_type}.{ptx_type} {{{accumulator}}}"
    )
    inputs = '"r"(int(accumulate)), "l"(b), "n"(TRANSPOSE_B)'
    return f"""
template <>
struct Instruction<{element}, {columns}> {{
  template <int TRANSPOSE_A, int TRANSPOSE_B>
  static DEVICE void issue(float (&d)[{count}], u64 a, u64 b, bool accumulate) {{
    asm volatile("{head}, {a[0]}, {b}, accumulate, 1, 1, {a[1]}, {transpose_b};}}"
                 : {outputs} : {inputs}, "l"(a), "n"(TRANSPOSE_A));
  }}
  template <int TRANSPOSE_B>
  static DEVICE void issue(float (&d)[{count}], const u32* a, u64 b, bool accumulate) {{
    asm volatile("{head}, {{{", ".join(a)}}}, {b}, accumulate, 1, 1, {transpose_b};}}"
                 : {outputs} : {inputs}, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }}
}};
"""
