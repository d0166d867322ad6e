"""What the sanitizer reports, and the sites through which a compiled kernel names each report's lines."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from bytewarp.errors import Location
from bytewarp.lowering.status import RELATED, Site

if TYPE_CHECKING:
    from bytewarp.lowering.sanitizer.clocks import ThreadState

_OTHER = "thread ({}, {}, {}) of block ({}, {}, {})"
_POSITION = ("i64",) * 6


class Problem(enum.Enum):
    """The name and the message of an error. Each subclass lists those of one kind of operation.

    An operation has a run of sites: first its line as another operation's error shows it, then one for each problem.
    """

    @property
    def offset(self) -> int:
        return 1 + list(type(self)).index(self)


class AccessProblem(Problem):
    RACE = "data race", "this thread {verb} memory that {other} also uses, and nothing orders the two"
    UNWRITTEN = "unwritten shared memory", "this thread {verb} an element that no thread has written"
    MISALIGNED = "misaligned address", "this thread {verb} several bytes at once, at an address that is no multiple"
    IN_FLIGHT = "missing wait", "this thread {verb} memory that a copy or a product may still be using"
    UNFENCED = "missing fence", "this thread {verb} shared memory, and no tma.fence() orders that after a write to it"
    ABANDONED = "missing wait", "this thread {verb} shared memory, and the block may end before that does"


class BarrierProblem(Problem):
    ELSEWHERE = "divergent barrier", "this thread waits here, and {other} at another barrier"
    PASSED = "divergent barrier", "this thread waits here, and {other} has gone past"
    COUNT = "divergent barrier", "this thread and {other} give one barrier different numbers of threads"


class MBarrierProblem(Problem):
    UNINITIALISED = "data race", "this thread {verb} an mbarrier, and no sync orders that after its init"
    UNFENCED = "missing fence", "this thread {verb} an mbarrier, and no fence_mbarrier_init() has followed its init"
    OVERRUN = (
        "mbarrier phase",
        "this thread {verb} an mbarrier in a new phase, and no wait for the last phase comes before. "
        "Either that wait is missing, or the last phase expected too few arrivals or bytes",
    )
    EARLY = "mbarrier phase", "this wait may return two phases early, as nothing orders it after the phase in between"
    LATE = "mbarrier phase", "this wait may miss its phase and hang, as the next phase can end before it"
    ABANDONED = "missing wait", "this thread {verb} an mbarrier of another block, which may have ended"


class ProductProblem(Problem):
    FIRST = "missing fence", "no wgmma.fence() comes before the first product"
    UNFENCED = "missing fence", "no wgmma.fence() comes between this product and the last use of its registers"
    IN_FLIGHT = "missing wait", "this thread {verb} registers that a product may still be reading"
    DIVERGENT = "divergent product", "this thread and {other} are of one warpgroup, and differ in product or tiles"


class Fault(Exception):
    """A thread's problem at an operation, and the other thread and operation that have a part in it."""

    def __init__(
        self, problem: Problem, site: int, thread: ThreadState, other_site: int = -1, other: ThreadState | None = None
    ) -> None:
        self.site, self.thread, self.other_site, self.other = site + problem.offset, thread, other_site, other


class Sites:
    """Adds operations' runs of sites to a kernel's list."""

    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites
        self._firsts: dict[tuple[type[Problem], str, Location | None], int] = {}

    def first(self, problems: type[Problem], verb: str, location: Location | None, noun: str = "") -> int:
        """Return the first site of an operation. In another's error, `noun` is the object of its verb."""
        key = problems, verb, location
        if key not in self._firsts:
            self._firsts[key] = len(self._sites)
            label = " ".join(filter(None, (_OTHER, verb, noun, "here")))
            self._sites.append(Site(label, _POSITION, RELATED, location))
            for name, message in (problem.value for problem in problems):
                self._sites.append(Site(message.format(verb=verb, other=_OTHER), _POSITION, name, location))
        return self._firsts[key]
