"""The StableHLO module of one custom call. It needs no TensorFlow, so any XLA can compile it."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

TARGET = "rankwise_collective"


class Phase(IntEnum):
    """What a custom call does of its collective. `native/xla/call.cc` carries it out."""

    WHOLE = 0
    START = 1
    """Launches an allreduce in place, and lets the stream go on."""
    DONE = 2
    """Makes the stream wait for the buffers of a `START`."""
    CONTRIBUTION = 3
    """Sends constants from the description and drops the result, so the device is not involved."""


class ElementType(NamedTuple):
    mlir: str
    number: int
    """TensorFlow's number for the dtype, which the ranks compare."""
    size: int


ELEMENT_TYPES = {
    "bool": ElementType("i1", 10, 1),
    "int8": ElementType("i8", 6, 1),
    "int16": ElementType("i16", 5, 2),
    "int32": ElementType("i32", 3, 4),
    "int64": ElementType("i64", 9, 8),
    "uint8": ElementType("ui8", 4, 1),
    "uint16": ElementType("ui16", 17, 2),
    "uint32": ElementType("ui32", 22, 4),
    "uint64": ElementType("ui64", 23, 8),
    "float16": ElementType("f16", 19, 2),
    "bfloat16": ElementType("bf16", 14, 2),
    "float32": ElementType("f32", 1, 4),
    "float64": ElementType("f64", 2, 8),
    "complex64": ElementType("complex<f32>", 8, 8),
    "complex128": ElementType("complex<f64>", 18, 16),
}


class Value(NamedTuple):
    """One tensor of a collective."""

    dtype: str
    shape: tuple[int, ...]
    result_shape: tuple[int, ...]
    constant: bytes = b""
    """Its elements, for a `CONTRIBUTION`."""


# The last operand and result. See `order.py`.
TOKEN = Value("float32", (1,) * 7, (1,) * 7)


def module(plan: bytes, values: Sequence[Value], phase: Phase, is_typed: bool) -> str:
    """Its function takes the values and the token, and returns the results and the token.

    `is_typed` chooses XLA's typed FFI over the older calling convention.
    """
    passed = [TOKEN] if phase is Phase.CONTRIBUTION else [*values, TOKEN]
    operands = [f"%operand{index}" for index in range(len(passed))]
    operand_types = [_tensor_type(each.dtype, each.shape) for each in passed]
    # For a matrix product, an older XLA for CPUs parses the `backend_config` of the computation's
    # root as JSON, and aborts. One more result, which nothing uses, keeps this call from being it.
    made = passed if is_typed else [*passed, TOKEN]
    result_types = [_tensor_type(each.dtype, each.result_shape) for each in made]
    results = [f"%result{index}" for index in range(len(made))]
    returned_types = ", ".join(result_types[: len(passed)])
    parameters = ", ".join(map(": ".join, zip(operands, operand_types, strict=True)))

    escaped = "".join(f"\\{byte:02X}" for byte in _describe(plan, values, phase))
    attributes = {
        "api_version": "4 : i32" if is_typed else "3 : i32",
        "backend_config": f'{{description = "{escaped}"}}' if is_typed else f'"{escaped}"',
        "has_side_effect": "true",
        "operand_layouts": _listed([_row_major(each.shape) for each in passed]),
        "result_layouts": _listed([_row_major(each.result_shape) for each in made]),
    }
    if phase in (Phase.START, Phase.DONE):
        attributes["output_operand_aliases"] = _listed(list(map(_alias, range(len(passed)))))
    return f"""
        module {{
          func.func public @main({parameters}) -> ({returned_types}) {{
            {", ".join(results)} = stablehlo.custom_call @{TARGET}({", ".join(operands)}) {{
              {", ".join(map(" = ".join, attributes.items()))}
            }} : ({", ".join(operand_types)}) -> ({", ".join(result_types)})
            return {", ".join(results[: len(passed)])} : {returned_types}
          }}
        }}"""


def _describe(plan: bytes, values: Sequence[Value], phase: Phase) -> bytes:
    """All that the target needs, because the untyped convention passes it nothing but addresses."""

    def pack(*numbers: int) -> bytes:
        return struct.pack(f"={len(numbers)}q", *numbers)

    parts = [pack(phase, len(values))]
    for dtype, shape, result_shape, constant in values:
        _, number, size = ELEMENT_TYPES[dtype]
        parts += [
            pack(number, size, len(shape), *shape, len(result_shape), *result_shape),
            constant,
        ]
    return b"".join([*parts, plan])


def _row_major(shape: tuple[int, ...]) -> str:
    """Unless a call names its layouts, XLA's GPU compiler picks any, and each on its own."""
    axes = list(reversed(range(len(shape)))) if shape else ""
    return f"dense<{axes}> : tensor<{len(shape)}xindex>"


def _alias(index: int) -> str:
    return (
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{index}], "
        f"operand_index = {index}, operand_tuple_indices = []>"
    )


def _tensor_type(dtype: str, shape: tuple[int, ...]) -> str:
    return f"tensor<{'x'.join([*map(str, shape), ELEMENT_TYPES[dtype].mlir])}>"


def _listed(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"
