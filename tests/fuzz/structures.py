"""Adds objects, aliases, containers, closures, generators, `match` and `with` to the random programs."""

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple

from tests.fuzz.generator import Generator, indented
from tests.fuzz.operators import members, spelling


@dataclass
class Box:
    first: object
    second: object

    def exchange(self, value):
        previous, self.first = self.first, value
        return previous

    def __enter__(self):
        self.first, self.second = self.second, self.first
        return self

    def __exit__(self, *exception):
        self.second = self.first


class Pair(NamedTuple):
    first: object
    second: object


class Mode(enum.Enum):
    ONE = "one"
    TWO = "two"
    THREE = "three"


CLASSES = {"Box": Box, "Pair": Pair, "Mode": Mode}


class Structure(NamedTuple):
    """In a template, `@` is the structure's name, `T` its type, `{}` a value of that type, `{index}` any int."""

    creation: str
    places: tuple = ()
    readings: tuple = ()
    actions: tuple = ()


STRUCTURES = (
    Structure(
        "@ = Box({}, {})\n@alias = @",
        places=("@.first", "@.second", "@alias.first"),
        readings=("@.exchange(@.second)",),
        actions=("@alias.exchange({})", "with @ as @entered:\n    @entered.first = {}"),
    ),
    Structure(
        "@ = Box({}, {})",
        places=("@.first", "@.second"),
        actions=("@ = Box(@.second, {})", "@ = Box({}, @.exchange({}))"),
    ),
    Structure(
        "@ = Pair({}, {})",
        readings=("@.first", "@[-1]", "@[i % 2]"),
        actions=("@ = Pair(@.second, {})", "@ = @._replace(first={})", "@ = Pair(*@[::-1])"),
    ),
    Structure(
        "@ = [{}, {}, {}]\n@alias = @",
        places=("@[0]", "@[-1]", "@alias[1]", "@[i % 3]"),
        actions=("@[{index} % 3] = {}", "@[0], *@rest = @[::-1]", "@.reverse()"),
    ),
    Structure(
        "@ = {{'a': {}, 'b': {}}}",
        places=("@['a']", "@['b']"),
        actions=("for @key in @:\n    @[@key] = {}",),
    ),
    Structure(
        "@ = None\n@default = {}",
        readings=("(@default if @ is None else @)", "(@ if @ is not None else @default)"),
        actions=("@ = {}", "@ = None", "@ = {} if {condition} else None", "if @ is not None:\n    @default = @"),
    ),
    Structure(
        "@ = {}\ndef @exchange(value):\n    nonlocal @\n    previous, @ = @, value\n    return previous",
        places=("@",),
        readings=("@exchange(T(1))",),
        actions=("@exchange({})",),
    ),
    Structure(
        "@ = Mode.ONE\n@values = ({}, {})",
        readings=("(@values[0] if @ is Mode.TWO else @values[1])",),
        actions=(
            "@ = Mode.TWO if {condition} else Mode.THREE",
            "match @:\n    case Mode.ONE:\n        @ = Mode.TWO"
            "\n    case Mode.TWO if {condition}:\n        @ = Mode.THREE"
            "\n    case _:\n        @values = ({}, @values[0])",
        ),
    ),
    Structure(
        "def @make(value):\n    yield value\n    for _ in range(i % 3):\n        yield {}\n@ = @make({})",
        readings=("next(@, T(1))",),
        actions=("next(@, None)",),
    ),
)
ARRAYS = (
    Structure(
        "@ = local(6, T)\n@[:] = {}\n@view = @[::-2]\n@grid = @.reshape(2, 3)",
        places=("@[0]", "@[i % 6]", "@view[-1]", "@view[i % 3]", "@grid[1, i % 3]", "@grid.T[2][0]"),
        actions=(
            "@[{index} % 6] = {}",
            "@[{index} % 9 - 4 : {index} % 9 - 2] = {}",
            "@[{index} % 8 - 4 :: -1 - i % 3] = {}",
            "@[1:] = @[:-1]",
            "@grid[i % 2] = @grid[1]",
        ),
    ),
)


class StructureGenerator(Generator):
    def statements(self, depth):
        compound = (self.generator_loop, self.match, self.paired_loop) * (depth > 0)
        return super().statements(depth) + (self.structure, self.act) * 3 + compound

    def fill(self, template, scope, kind):
        for field, write in (
            ("{}", lambda: self.expression(scope, kind, 1)),
            ("{index}", lambda: self.expression(scope, int, 1)),
            ("{condition}", lambda: self.condition(scope, 1)),
        ):
            first, *rest = template.split(field)
            template = first + "".join(write() + part for part in rest)
        return template.replace("{{", "{").replace("}}", "}")

    def structure(self, scope, depth):
        if scope.result is not None:  # A helper has no `i`.
            return self.define(scope, depth)
        name, kind = self.name("c"), self.kind()
        structure = self.pick(STRUCTURES + ARRAYS * 2 * (kind in self.dtypes))

        def named(template):
            cls = spelling(members(kind)[0])
            return template.replace("@", name).replace("T(", f"{cls}(").replace(" T)", f" {cls})")

        text = self.fill(named(structure.creation), scope, kind)
        for place in structure.places + structure.readings:
            scope = scope.with_variable(named(place), kind, assignable=place in structure.places)
        actions = tuple((named(action), kind) for action in structure.actions)
        return text, replace(scope, actions=scope.actions + actions)

    def act(self, scope, depth):
        if not scope.actions:
            return self.structure(scope, depth)
        template, kind = self.pick(scope.actions)
        return self.fill(template, scope, kind), scope

    def generator_loop(self, scope, depth):
        """The generator reads the variables around it, which the loop's body changes between its steps."""
        name, step, item, kind = self.name("g"), self.name("j"), self.name("e"), self.kind()
        loop = f"for {step} in {self.iterable(scope)}:\n"
        pieces = (
            "yield {}",
            "if {condition}:\n    yield {}",
            "if {condition}:\n    return",
            "if {condition}:\n    continue",
            "yield from ({}, {})",
        )
        body = "\n".join(["yield {}", *(self.pick(pieces) for _ in range(self.number(0, 2)))][::-1])
        body = loop + indented(self.fill(body, scope.with_variable(step, int), kind))
        body += self.fill("\nyield {}", scope, kind) * self.number(0, 1)
        consumer = self.suite(f"for {item} in {name}():", scope.looping().with_variable(item, kind), depth)
        return self.with_else(f"def {name}():\n{indented(body)}\n{consumer}", scope, depth)

    def paired_loop(self, scope, depth):
        first, second, kind = self.name("j"), self.name("e"), self.kind()
        items = self.fill(self.pick(("({}, {})", "[{}, {}, {}]", "({} for _ in range(2))")), scope, kind)
        pairs = self.pick((f"enumerate({items}, -1)", f"zip({self.iterable(scope)}, {items})"))
        inner = scope.looping().with_variable(first, int).with_variable(second, kind)
        return self.suite(f"for {first}, {second} in {pairs}:", inner, depth), scope

    def match(self, scope, depth):
        name, kind = self.name("m"), self.kind()
        inner = scope.with_variable(name, kind)
        patterns = (f"(0, {name})", f"(1 | 3, {name}) if {self.condition(inner, 1)}", f"Pair(second={name})")
        cases = [self.suite(f"case {pattern}:", inner, depth) for pattern in patterns[: self.number(1, 3)]]
        return self.fill("match Pair({index} % 4, {}):\n", scope, kind) + indented("\n".join(cases)), scope
