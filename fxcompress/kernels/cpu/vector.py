"""A thin typed layer over llvmlite's IRBuilder: vectors with operators, pointers, variables and loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
ADDRESS = ir.PointerType()

Operand: TypeAlias = "Value | int | float"


def bits_of(element: ir.Type) -> int:
    return 32 if element == F32 else element.width


def _shaped(element: ir.Type, lanes: int | None) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes else element


def _suffix(type: ir.Type) -> str:
    """How an overloaded intrinsic spells a type."""
    return f"v{type.count}{type.element.intrinsic_name}" if isinstance(type, ir.VectorType) else type.intrinsic_name


def _arithmetic(integer: str | None, real: str | None = None) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.paired(other)
        emit = getattr(self.code.builder, str(real if self.element == F32 else integer))
        return Value(self.code, emit(left.raw, right.raw))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.paired(other)
        compare = self.code.builder.fcmp_ordered if self.element == F32 else self.code.builder.icmp_signed
        return Value(self.code, compare(symbol, left.raw, right.raw))

    return apply


class Value:
    """A scalar or a vector. Numbers and scalars broadcast; integers are signed unless a method says otherwise."""

    factor = 1

    def __init__(self, code: "Code", raw: ir.Value) -> None:
        self.code, self.raw = code, raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.lanes: int | None = raw.type.count if is_vector else None
        self.element: ir.Type = raw.type.element if is_vector else raw.type

    __add__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic(None, "fdiv")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    shift_right_signed = _arithmetic("ashr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __invert__(self) -> "Value":
        return Value(self.code, self.code.builder.not_(self.raw))

    def paired(self, other: Operand) -> tuple["Value", "Value"]:
        value = other if isinstance(other, Value) else self.code.constant(other, self.element, self.lanes)
        return self.splat(value.lanes), value.splat(self.lanes)

    def splat(self, lanes: int | None) -> "Value":
        if self.lanes or not lanes:
            return self
        builder, empty = self.code.builder, ir.Constant(ir.VectorType(self.element, lanes), ir.Undefined)
        first = builder.insert_element(empty, self.raw, I32(0))
        return Value(self.code, builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None)))

    def to(self, element: ir.Type, signed: bool = True) -> "Value":
        """Convert integers to float32, or to integers of another width."""
        builder = self.code.builder
        widen = builder.sext if signed else builder.zext
        convert = builder.sitofp if element == F32 else widen if element.width > self.element.width else builder.trunc
        return Value(self.code, convert(self.raw, _shaped(element, self.lanes)))

    def view(self, element: ir.Type) -> "Value":
        """The same bits as another element type."""
        lanes = self.lanes and self.lanes * bits_of(self.element) // bits_of(element)
        return Value(self.code, self.code.builder.bitcast(self.raw, _shaped(element, lanes)))

    def as_float(self) -> "Value":
        """The float32 whose bits are in an argument."""
        return self.to(I32).view(F32)

    def where(self, chosen: "Value", otherwise: Operand) -> "Value":
        chosen, other = chosen.paired(otherwise)
        return Value(self.code, self.code.builder.select(self.raw, chosen.raw, other.raw))

    def shuffled(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """Pick lanes from this vector followed by the other."""
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, other.raw, order))

    def permuted(self, order: "Value") -> "Value":
        """Pick lanes by a vector of numbers. LLVM makes one instruction of this where there is one."""
        builder, numbers = self.code.builder, (order & ((self.lanes or 1) - 1)).scalars()
        return self.code.vector([Value(self.code, builder.extract_element(self.raw, each.raw)) for each in numbers])

    def scalars(self) -> list["Value"]:
        return [Value(self.code, self.code.builder.extract_element(self.raw, I32(at))) for at in range(self.lanes or 1)]

    def folded(self, combine: Callable[["Value", "Value"], "Value"], run: int | None = None) -> "Value":
        """All lanes combined, in every lane; or with `run`, each run of that many."""
        lanes = range(self.lanes or 1)
        for step in range((run or len(lanes)).bit_length() - 1):
            self = combine(self, self.shuffled(self, [lane ^ (1 << step) for lane in lanes]))
        return self

    def _elementwise(self, name: str, *others: Operand) -> "Value":
        operands = [self.paired(other)[1] for other in others]
        return self.code.intrinsic(f"llvm.{name}.{_suffix(self.raw.type)}", self.raw.type, self, *operands)

    def min(self, other: Operand) -> "Value":
        return (self < other).where(self, other) if self.element == F32 else self._elementwise("smin", other)

    def max(self, other: Operand) -> "Value":
        """For floats, `other` where either is NaN, which is one instruction on x86."""
        return (self > other).where(self, other) if self.element == F32 else self._elementwise("smax", other)

    def multiply_add(self, factor: Operand, addend: Operand) -> "Value":
        return self._elementwise("fmuladd", factor, addend)

    def polynomial(self, coefficients: Sequence[float]) -> "Value":
        """The highest power's is first."""
        result = self.code.constant(coefficients[0], F32, self.lanes)
        for coefficient in coefficients[1:]:
            result = result.multiply_add(self, coefficient)
        return result

    def sqrt(self) -> "Value":
        return self._elementwise("sqrt")

    def multiple_of(self, factor: int) -> "Value":
        """The same integer, for which `for_vectors` needs no code for a ragged end."""
        same = Value(self.code, self.raw)
        same.factor = factor
        return same

    def reduce(self, operation: str) -> "Value":
        """Fold the integer lanes with "add", "smin", "smax" or "and"."""
        return self.code.intrinsic(f"llvm.vector.reduce.{operation}.{_suffix(self.raw.type)}", self.element, self)


class Pointer:
    """An address that counts in elements. `count` limits a vector access to its first lanes."""

    def __init__(self, code: "Code", raw: ir.Value, element: ir.Type) -> None:
        self.code, self.raw, self.element = code, raw, element

    def __add__(self, offset: "Value | int") -> "Pointer":
        raw = self.code.builder.gep(self.raw, [self.code.index(offset).raw], source_etype=self.element)
        return Pointer(self.code, raw, self.element)

    def cast(self, element: ir.Type) -> "Pointer":
        return Pointer(self.code, self.raw, element)

    def _mask(self, lanes: int, count: Value) -> Value:
        return self.code.lane_numbers(lanes) < count.to(I32)

    def load(self, lanes: int | None = None, count: Value | None = None) -> Value:
        """Lanes past `count` are zero."""
        type, code = _shaped(self.element, lanes), self.code
        if count is None or lanes is None:
            return Value(code, code.builder.load(self.raw, typ=type, align=1))
        operands = (code.constant(1, I32), self._mask(lanes, count), code.constant(0, self.element, lanes))
        return code.intrinsic(f"llvm.masked.load.{_suffix(type)}.p0", type, self, *operands)

    def store(self, value: Value, count: Value | None = None) -> None:
        code = self.code
        if count is None or value.lanes is None:
            code.builder.store(value.raw, self.raw, align=1)
            return
        operands = (value, self, code.constant(1, I32), self._mask(value.lanes, count))
        code.intrinsic(f"llvm.masked.store.{_suffix(value.raw.type)}.p0", ir.VoidType(), *operands)

    def fetch_add(self, amount: Value, ordering: str = "monotonic") -> Value:
        """Add atomically, and return what was there."""
        return Value(self.code, self.code.builder.atomic_rmw("add", self.raw, amount.raw, ordering))

    def acquire(self) -> Value:
        """Load atomically. What other threads wrote before they released this is then visible."""
        return Value(self.code, self.code.builder.load_atomic(self.raw, "acquire", 8, typ=self.element))

    def prefetch(self, level: int) -> None:
        """Start reading this line into cache level 1 or 2. It never faults."""
        read, locality, data = (self.code.constant(flag, I32) for flag in (0, 4 - level, 1))
        self.code.intrinsic("llvm.prefetch.p0", ir.VoidType(), self, read, locality, data)


class Variable:
    """A value that changes inside loops. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._lanes = initial.lanes
        self._slot = initial.code.stack(initial.element, initial.lanes)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value)


class Code:
    """One function under construction: `void kernel(i64 first_task, i64 end_task, i64* arguments)`."""

    def __init__(self, converts_halves: bool = False) -> None:
        self.converts_halves = converts_halves
        """Whether the processor has instructions for float16."""
        self.module = ir.Module()
        self._function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [I64, I64, ADDRESS]), "kernel")
        self._function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self.builder = ir.IRBuilder(self._function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.argument_block = Pointer(self, self._function.args[2], I64)

    def arguments(self, names: Sequence[str]) -> dict[str, Value]:
        return {name: (self.argument_block + position).load() for position, name in enumerate(names)}

    @contextmanager
    def tasks(self) -> Iterator[Value]:
        """The kernel's outer loop, over the tasks that one thread was given."""
        with self.loop(*(Value(self, bound) for bound in self._function.args[:2])) as task:
            yield task
        self.builder.ret_void()

    def constant(self, number: float, element: ir.Type, lanes: int | None = None) -> Value:
        scalar = element(float(number) if element == F32 else number)
        return Value(self, ir.VectorType(element, lanes)([scalar] * lanes) if lanes else scalar)

    def vector(self, scalars: Sequence[Value]) -> Value:
        raw = ir.Constant(ir.VectorType(scalars[0].element, len(scalars)), ir.Undefined)
        for lane, scalar in enumerate(scalars):
            raw = self.builder.insert_element(raw, scalar.raw, I32(lane))
        return Value(self, raw)

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, ir.VectorType(I32, lanes)(list(range(lanes))))

    def index(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(number, I64)

    def pointer(self, address: Value, element: ir.Type) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.raw, ADDRESS), element)

    def stack(self, element: ir.Type, count: int | None) -> Pointer:
        slot = self._entry.alloca(_shaped(element, count))
        slot.type, slot.align = ADDRESS, 64
        return Pointer(self, slot, element)

    def intrinsic(self, name: str, result: ir.Type, *operands: Value | Pointer) -> Value:
        raws = [operand.raw for operand in operands]
        function = self.module.globals.get(name)
        if function is None:
            function = ir.Function(self.module, ir.FunctionType(result, [raw.type for raw in raws]), name)
        return Value(self, self.builder.call(function, raws))

    def call(self, address: Value, *operands: Value | Pointer) -> None:
        raws = [operand.raw for operand in operands]
        signature = ir.FunctionType(ir.VoidType(), [raw.type for raw in raws])
        self.builder.call(self.builder.inttoptr(address.raw, signature.as_pointer()), raws)

    def pause(self) -> None:
        self.intrinsic("llvm.x86.sse2.pause", ir.VoidType())

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition()`."""
        test = self.builder.append_basic_block()
        self.builder.branch(test)
        self.builder.position_at_end(test)
        with self.when(condition()):
            yield
            self.builder.branch(test)

    def when(self, condition: Value) -> Any:
        """A context whose code runs if the condition holds."""
        return self.builder.if_then(condition.raw)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step)`."""
        counter = Variable(self.index(start))
        with self.when(counter.value < stop):
            body = self.builder.append_basic_block()
            self.builder.branch(body)
            self.builder.position_at_end(body)
            current = counter.value
            yield current
            counter.value = current + step
            done = self.builder.append_basic_block()
            self.builder.cbranch((counter.value < stop).raw, body, done)
            self.builder.position_at_end(done)

    @contextmanager
    def claims(self, counter: Pointer, total: Value, step: Value) -> Iterator[Value]:
        """A loop over `range(total)` that threads share. Each takes `step` items at a time from a common counter."""
        claim = self.builder.append_basic_block()
        self.builder.branch(claim)
        self.builder.position_at_end(claim)
        first = counter.fetch_add(step)
        with self.when(first < total):
            with self.loop(first, total.min(first + step)) as item:
                yield item
            self.builder.branch(claim)

    def for_vectors(self, count: Value, lanes: int, body: Callable[[Value, Value | None], None]) -> None:
        """Call `body(offset, None)` for each whole vector in `count` elements, then `body(offset, rest)`."""
        whole = count & -lanes
        with self.loop(0, whole, lanes) as offset:
            body(offset, None)
        if count.factor % lanes:
            with self.when(whole < count):
                body(whole, count - whole)
