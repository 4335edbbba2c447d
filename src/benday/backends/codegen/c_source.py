"""Prints the loop IR as C. Only numbers and names of our own making reach the text."""

import math
from collections.abc import Iterable, Iterator, Sequence

from benday.backends.codegen.syntax import (
    Address,
    Apply,
    Call,
    Declare,
    Do,
    Expression,
    Fail,
    For,
    Index,
    Lambda,
    Let,
    Load,
    Number,
    Procedure,
    Statement,
    Store,
    Variable,
    When,
    as_expression,
)
from benday.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, UINT64, DType, is_float, widened

LOW_PRECISION = {FLOAT16: "f16", BFLOAT16: "bf16"}  # low_precision.h converts them
PARAMETERS = "char *const *operands, const i64 *arguments, i64 task, const struct worker *worker"


def stored_type(dtype: DType) -> str:
    return "u8" if dtype == BOOL else LOW_PRECISION.get(dtype) or f"{dtype.kind}{dtype.itemsize * 8}"


def computed_type(dtype: DType) -> str:
    """Return the C type in which `dtype` is computed.

    A boolean is as wide as a float in a register, so that the two share a vector length.
    """
    return "i32" if dtype == BOOL else stored_type(widened(dtype))


def function_body(procedure: Procedure) -> str:
    """Return the kernel's C without its name, so that equal kernels have equal text."""
    lines = [
        f"{stored_type(memory.dtype)} *const {memory.name} = (void *)operands[{position}];"
        for position, memory in enumerate(procedure.operands)
    ]
    return indented([*lines, *_block(procedure.body), "return 0;"])


def indented(lines: Iterable[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)


def statements_text(statements: Sequence[Statement]) -> str:
    return indented("\n".join(_block(statements)).splitlines())


def function_source(name: str, body: str, linkage: str = "EXPORTED") -> str:
    return f"\n{linkage} int {name}({PARAMETERS}) {{\n{body}}}\n"


def _block(statements: Sequence[Statement]) -> Iterator[str]:
    for statement in statements:
        yield from _statement(statement)


def _nested(head: str, statements: Sequence[Statement]) -> Iterator[str]:
    yield f"{head} {{"
    yield from (f"    {line}" for line in _block(statements))
    yield "}"


def _statement(statement: Statement) -> Iterator[str]:
    match statement:
        case Let(variable, value):
            yield f"const {computed_type(variable.dtype)} {variable.name} = {_expression(value)};"
        case Store(memory, index, Variable() as value) if memory.dtype == value.dtype == BFLOAT16:
            yield f"{memory.name}[{_expression(index)}] = rounded_to_bf16({value.name});"
        case Store(memory, index, value):
            yield f"{memory.name}[{_expression(index)}] = {_converted('to', memory.dtype, _expression(value))};"
        case Declare(memory, None, offset):
            address = f"worker->scratch + {_expression(offset)}"
            yield f"{stored_type(memory.dtype)} *const {memory.name} = (void *)({address});"
        case Declare(memory, size):
            yield f"_Alignas(64) {stored_type(memory.dtype)} {memory.name}[{size}];"
        case For(Variable(name), start, stop, body, step, vector, unrolled, lanes):
            if vector:
                yield f"#pragma omp simd safelen({lanes})" if lanes else "#pragma omp simd"
            elif unrolled:
                yield f"#pragma unroll {unrolled}"
            head = (
                f"for (i64 {name} = {_expression(start)}; {name} < {_expression(stop)}; {name} += {_expression(step)})"
            )
            yield from _nested(head, body)
        case When(condition, body):
            yield from _nested(f"if ({_expression(condition)})", body)
        case Call(routine, dtype, arguments):
            yield f"worker->core_{stored_type(dtype)}->{routine}({', '.join(map(_expression, arguments))});"
        case Do(template, arguments):
            yield from f"{template.format(*map(_expression, arguments))};".splitlines()
        case Fail(position, value):
            yield f"worker->fault->position = {_expression(position)};"
            yield f"worker->fault->value = {_expression(value)};"
            yield "return 1;"


def _expression(expression: Index) -> str:
    match as_expression(expression):
        case Number(value, dtype):
            return _number(value, dtype)
        case Variable(name):
            return name
        case Load(memory, index):
            return _converted("from", memory.dtype, f"{memory.name}[{_expression(index)}]")
        case Address(memory, index):
            return f"{memory.name} + {_expression(index)}"
        case Apply() as application:
            return _application(application)
        case Lambda(parameters, body, result):
            listed = ", ".join(f"{computed_type(parameter.dtype)} {parameter.name}" for parameter in parameters)
            ending = [Do("return {0}", [result])] if result else []
            return f"[&]({listed}) {{\n{statements_text([*body, *ending])}}}"
    raise TypeError(f"{expression!r} is not in the loop IR")


def _converted(direction: str, dtype: DType, text: str) -> str:
    return f"{direction}_{LOW_PRECISION[dtype]}({text})" if dtype in LOW_PRECISION else text


def _application(application: Apply) -> str:
    arguments: Sequence[Expression] = application.arguments
    text = application.function.template.format(*map(_expression, arguments), t=computed_type(arguments[0].dtype))
    if application.dtype in LOW_PRECISION:  # rounded as if it were stored, so that fusion changes no result
        return _converted("round", application.dtype, text)
    if all(argument.dtype == application.dtype for argument in arguments) and application.dtype.itemsize >= 4:
        return f"({text})"
    return f"(({text}) != 0)" if application.dtype == BOOL else f"(({computed_type(application.dtype)})({text}))"


def _number(value: float, dtype: DType) -> str:
    if not is_float(dtype):
        integer = int(value)
        if dtype == BOOL or (0 <= integer < 2**31 and dtype.kind == "i" and dtype.itemsize < 8):
            return str(integer)
        if dtype.itemsize == 8 and dtype != UINT64 and integer >= 0:
            return f"{integer}LL"
        return f"(({computed_type(dtype)}){integer % 2**64}ULL)"
    suffix = "f" if widened(dtype) == FLOAT32 else ""
    if math.isnan(value):
        return f'__builtin_nan{suffix}("")'
    text = (
        f"{math.copysign(1, value):.0f} * __builtin_inf{suffix}()" if math.isinf(value) else f"{float(value)!r}{suffix}"
    )
    return f"({text})" if text.startswith("-") or math.isinf(value) else text
