"""Applies the rules: those of `DisjointSlice` to every kernel, and all of them to one that is declared safe."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from bytewarp.errors import SafetyError
from bytewarp.lowering.analysis.accesses import Access, Origins, access_of, is_ours, is_tile_operation
from bytewarp.lowering.analysis.symbols import BlockShape, Subject
from bytewarp.lowering.analysis.uniformity import Uniformity, is_block_barrier, is_warp_collective
from bytewarp.lowering.analysis.written import written_parameters
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.collectives import block as block_library
from bytewarp.lowering.passes import DEFAULT_PASSES
from bytewarp.lowering.passes.cleanup import simplify
from bytewarp.lowering.passes.launch import apply_launch_facts
from bytewarp.lowering.safety import markers
from bytewarp.lowering.safety.axes import apply_axes
from bytewarp.lowering.safety.races import Contested, check_races, end_blocks_at_barriers
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Module, Operation, Value

_HARMLESS = frozenset("fence prefetch clock nanoseconds sleep dynamic_shared".split())
_VOUCH = "or vouch for it in `with bw.unsafe():`"


def enforce(program: Program) -> None:
    """Raise `SafetyError`, or else remove the markers."""
    module, options = program.module, program.options
    disjoint = [it.operands[0] for it in module.kernel.operations() if it.opcode is markers.DISJOINT]
    # A launch treats each as an output, and so keeps other arguments off it.
    program.written = tuple(map(module.kernel.parameters.index, disjoint))
    if options.safe or disjoint:
        shape = apply_axes(module, options)
        simplify(module)
        apply_launch_facts(module, options)
        end_blocks_at_barriers(module.kernel)
        checker = _Checker(module)
        checker.check_ownership()
        if options.safe:
            _check_options(program)
            checker.check_all(shape)
    markers.remove_markers(module)


def _check_options(program: Program) -> None:
    if not program.options.trace.boundscheck:
        raise SafetyError("a safe kernel keeps its bounds checks", "leave out boundscheck=False")
    for item in program.options.passes or ():
        if item not in DEFAULT_PASSES:
            cause = f"a safe kernel cannot take the pass {getattr(item, '__name__', item)}, which could undo the proof"
            raise SafetyError(cause, "choose among bw.DEFAULT_PASSES, or leave out safe=True")


def _refusal(
    cause: str, hint: str, operation: Operation, label: str = "", other: Operation | None = None
) -> SafetyError:
    related = [(label, other.location)] if other is not None and other.location else []
    return SafetyError(cause, hint, operation.location, related)


class _Checker:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._origins = Origins(module)
        self._names = dict(zip(module.kernel.parameters, (it.name for it in module.parameters), strict=True))
        functions = module.functions.values()
        self._vouched = {operation for function in functions for operation in markers.vouched_for(function)}
        self._operations = [it for function in functions for it in function.operations() if it not in self._vouched]

    # Ownership.

    def _slices(self, own: Operation) -> list[Value]:
        """Return the parameters that a marker may stand for."""
        roots = self._origins.of(own.operands[0])
        if any(self._origins.kind(root) != "disjoint" for root in roots):
            raise _refusal("this DisjointSlice may be another thread's", "use the kernel's own parameter", own)
        return [self._origins.definitions[root].operands[0] for root in roots]

    def _claim(self, index: Value) -> tuple[int, int] | None:
        """Return which coordinate of a `ThreadIndex` a value is on every path, and of how many."""
        origins, claims, roots = self._origins, set(), list(self._origins.of(index))
        for root in roots:  # The list grows by what each turn of a grid-stride loop starts from.
            made = origins.definitions.get(root)
            if made is not None and made.opcode is markers.CLAIM:
                claims.add((made.attributes["axis"], made.attributes["axes"]))
            elif made is not None and made.opcode is ops.ADD and origins.kind(made.operands[1]) == "stride":
                roots += [it for it in origins.of(made.operands[0]) if it not in roots]
            else:
                return None
        return claims.pop() if len(claims) == 1 else None

    def _scheme(self, own: Operation) -> str:
        """Name the way in which an access divides its array among the threads."""
        if tile := own.attributes["tile"]:
            return f"a tile of shape {tile} for each {own.attributes['owner']}"
        claims = [self._claim(index) for index in own.operands[1:]]
        if not any(all((axis, axes) in claims for axis in range(axes)) for axes in (1, 2, 3)):
            cause = "a DisjointSlice is indexed by a plain int, which another thread may have too"
            if any(claims):
                cause = "a DisjointSlice is indexed by only some coordinates of a ThreadIndex"
            hint = f"use bw.thread_index(), .indices() or .tile(), with no arithmetic on the index; {_VOUCH}"
            raise _refusal(cause, hint, own)
        names = (
            ":" if it is None else "thread_index()" if it[1] == 1 else f"thread_index({it[1]})[{it[0]}]"
            for it in claims
        )
        return f"[{', '.join(names)}]"

    def check_ownership(self) -> None:
        schemes: dict[Value, tuple[str, Operation]] = {}
        for operation in self._operations:
            if operation.opcode is markers.OWN:
                for array in self._slices(operation):
                    scheme = self._scheme(operation)
                    earlier, other = schemes.setdefault(array, (scheme, operation))
                    if scheme != earlier:
                        cause = f"{self._names[array]!r} is divided among the threads in two ways: here by {scheme}"
                        raise _refusal(cause, "keep to one, or use two kernels", operation, f"and by {earlier}", other)
            elif access_of(operation) and "disjoint" in map(
                self._origins.kind, self._origins.of(operation.operands[0])
            ):
                raise _refusal(
                    "this reaches into a DisjointSlice with no proof", "index it by a ThreadIndex", operation
                )

    # The rest.

    def check_all(self, shape: BlockShape) -> None:
        inlined = set(self._module.kernel.operations())
        contested: dict[Operation, Contested] = {}
        arguments: dict[Value, list[Access]] = {}
        for operation in self._operations:
            collective = is_block_barrier(operation) or is_warp_collective(operation) or is_tile_operation(operation)
            if (access := access_of(operation)) is not None:
                if arrays := frozenset(self._contested_by(access, arguments)):
                    contested[operation] = Contested(access, arrays)
            elif not collective and _is_raw(operation):
                cause = f"{operation.opcode.name} is a raw operation here, whose effect on other threads is not checked"
                raise _refusal(cause, "vouch for it in `with bw.unsafe():`", operation)
            if operation not in inlined and (collective or operation in contested):
                cause = "barriers and shared memory cannot be checked in a function that is not inlined"
                raise _refusal(cause, f"write it as a loop, {_VOUCH}", operation)
        for array, accesses in arguments.items():
            self._check_argument(self._names[array], accesses)
        contested = _without_tiles(contested)

        parameters = self._module.kernel.parameters
        subject, written = Subject(self._module), {parameters[index] for index in written_parameters(self._module)}
        uniformity = Uniformity(subject, written)
        self._check_collectives(subject, uniformity, "block")
        if any(map(is_warp_collective, self._operations)):
            self._check_collectives(subject, Uniformity(subject, written, shape), "warp")
        check_races(subject, uniformity, shape, contested)

    def _contested_by(self, access: Access, arguments: dict[Value, list[Access]]) -> Iterator[Hashable]:
        """Yield the arrays of its block that an access may touch, and list it under the plain arguments that it may."""
        operation = access.operation
        for root in self._origins.of(operation.operands[0]):
            kind, made = self._origins.kind(root), self._origins.definitions.get(root)
            if made is None:
                arguments.setdefault(root, []).append(access)
            elif kind == "own":
                yield from self._slices(made) if made.attributes["owner"] != "thread" else ()
            elif kind == "dynamic_shared":
                yield kind
            elif kind == "shared":
                # What a block's reduction keeps to itself is in order if its barriers are uniform.
                if not (made.location and made.location.internal and made.location.file == block_library.__file__):
                    yield root
            elif kind not in ("local", "table"):
                cause = "there is no telling which array this accesses: it came from another thread or a raw operation"
                raise _refusal(cause, f"exchange indices and not arrays, {_VOUCH}", operation)

    def _check_argument(self, name: str, accesses: list[Access]) -> None:
        """An argument that is not a `DisjointSlice` is only read, or only touched by atomics of one width."""
        update = min((access for access in accesses if access.writes), key=lambda it: it.atomic, default=None)
        if update is None:
            return
        if not update.atomic:
            cause = f"{name!r} is written, but nothing shows that threads write different elements"
            raise _refusal(cause, f"annotate it with bw.DisjointSlice, use bw.atomic, {_VOUCH}", update.operation)
        for operation, size, _, atomic in accesses:
            if not atomic or size != update.size:
                cause = f"{name!r} is {'used with another width' if atomic else 'read'} while it is being updated"
                hint = "use bw.atomic.load on the same dtype, or read it in a later launch"
                raise _refusal(cause, hint, operation, "another thread may update it here", update.operation)
            if (scope := operation.attributes["scope"]) in ("block", "cluster"):
                cause = f"this is atomic only within a {scope}, but every block can reach {name!r}"
                raise _refusal(cause, f"use the scope 'device', {_VOUCH}", operation)

    def _check_collectives(self, subject: Subject, uniformity: Uniformity, scope: str) -> None:
        what, selects = ("barrier", is_block_barrier) if scope == "block" else ("warp operation", is_warp_collective)
        for block in subject.flow.blocks:
            for operation in filter(selects, block.operations):
                if operation in self._vouched:
                    continue
                if block in uniformity.parted:
                    cause = f"only some threads of a {scope} may reach this {what}"
                    hint = f"move it out of the branch or loop, and return only after it; {_VOUCH}"
                    raise _refusal(cause, hint, operation, "they may part here", uniformity.parted[block])
                if scope == "warp" and operation.operands[-1] in uniformity.divergent:
                    raise _refusal(
                        "the lanes of a warp may disagree on this mask", f"use the whole warp, {_VOUCH}", operation
                    )


def _without_tiles(contested: dict[Operation, Contested]) -> dict[Operation, Contested]:
    """Tile operations order themselves, but nothing says which thread touches which element of a tile."""
    tiled = {array: it for it, found in contested.items() if is_tile_operation(it) for array in found.arrays}
    plain = {operation: found for operation, found in contested.items() if not is_tile_operation(operation)}
    for operation, found in plain.items():
        for array in found.arrays & tiled.keys():
            cause = "one thread accesses an array that the block also accesses by tiles"
            raise _refusal(cause, f"keep to one of the two, {_VOUCH}", operation, "the block does here", tiled[array])
    return plain


def _is_raw(operation: Operation) -> bool:
    opcode = operation.opcode
    if not isinstance(opcode, Intrinsic):
        return False
    pure = not (opcode.effects or opcode.convergent or any(result.type.is_pointer for result in operation.results))
    return not (is_ours(operation) and (pure or opcode.name in _HARMLESS))
