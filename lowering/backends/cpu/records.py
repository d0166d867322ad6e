"""The records that hold a running launch on the CPU. Each field is a 64-bit word, named here by its index.

A block's memory is its record, then one record for each warp, then one for each thread. A record goes on with the
scratch memory that the kernel asks for, and a thread's then with its local arrays and its frame.
"""

WARP_SIZE = 32
USER_BARRIERS = 16
BARRIERS = USER_BARRIERS + 8
"""The user's barriers, then one for each warpgroup."""
SHARED_WINDOW = 1 << 18
"""The distance between the shared memories of a cluster's blocks."""
SHARED_ALIGNMENT = 1024
RECORD_ALIGNMENT = 64


class Reason:
    """Why a thread hands control back to the scheduler."""

    DONE = 0
    WARP = 1
    """It meets the lanes of its MASK, and offers them its VALUE. With no mask, it meets the lanes at the same point."""
    BARRIER = 2
    """It waits at its BARRIER for COUNT threads, or for all if that is 0. Its VALUE is its vote."""
    ARRIVAL = 3
    """It counts towards such a barrier, and goes on."""
    CLUSTER = 4
    """It waits until each thread of its cluster has as many CLUSTER_ARRIVALS."""
    BLOCKED = 5
    """It waits for a condition, which it tests whenever it is resumed."""
    SPIN = 6
    """It has finished an iteration of a loop that changes nothing, and that only another thread's write can end."""
    PAUSE = 7
    """It could go on."""


class Spin:
    """A thread sets OUTSIDE and ENTERED. The scheduler turns ENTERED into INSIDE when the thread next yields."""

    OUTSIDE, ENTERED, INSIDE = range(3)


class KernelField:
    """The record that describes a kernel to the scheduler."""

    STEP = 0
    """The address of `reason step(parameters, thread, block)`, which runs a thread up to its next wait."""
    REPORT = 1
    """The address of a function like STEP, which records that a thread is stuck, and says if it is the first error."""
    THREAD_BYTES, THREAD_CLEARED, WARP_BYTES, BLOCK_BYTES = range(2, 6)
    STATIC_SHARED = 6
    CLUSTER_X, CLUSTER_Y, CLUSTER_Z = range(7, 10)
    COOPERATIVE = 10
    REFUSED = 11
    """The scheduler sets this to the bytes that it could not allocate."""
    WORDS = 12


class ThreadField:
    """The record of one thread."""

    X, Y, Z, RANK = range(4)
    WARP = 4
    """The address of its warp's record."""
    POINT = 5
    """Where it resumes: 0 at the start, and otherwise the number of a suspension point."""
    REASON, MASK, VALUE, BARRIER, COUNT = range(6, 11)
    GROUP, BALLOT = range(11, 13)
    """The lanes that it has just met, and those of them that offered anything but 0."""
    STALLED = 13
    """Set while it is BLOCKED, and cleared by the thread when its condition comes true."""
    CLUSTER_ARRIVALS, GRID_PHASE = range(14, 16)
    SPIN = 16
    """Where it is with respect to loops that change nothing: a `Spin`."""
    WORDS = 17


class WarpField:
    """The record of one warp."""

    LIVE, RUNNABLE, MEETING, AT_BARRIER, AT_CLUSTER = range(5)
    """Sets of lanes."""
    THREADS = 5
    """The address of the first lane's record."""
    VOTES, VOTERS = range(6, 8)
    """The outcome of the last barrier."""
    VALUES = 8
    """What each lane offered when it last met others."""
    WORDS = VALUES + WARP_SIZE


class BlockField:
    """The record of one block."""

    X, Y, Z = range(3)
    SIZE_X, SIZE_Y, SIZE_Z = range(3, 6)
    GRID_X, GRID_Y, GRID_Z = range(6, 9)
    CLUSTER_X, CLUSTER_Y, CLUSTER_Z, CLUSTER_RANK = range(9, 13)
    DYNAMIC_BYTES = 13
    ABORT = 14
    """The address of the word that stops the launch."""
    SHARED, CLUSTER_SHARED = range(15, 17)
    """The address of its shared memory, and of that of its cluster's first block."""
    FIRST = 17
    """The address of the record of the first block that is resident with it."""
    WARPS, WARP_COUNT, LIVE_WARPS = range(18, 21)
    """The address of the first warp's record, how many there are, and the set of those with a live lane."""
    GRID_ARRIVALS = 21
    WAITING, ARRIVED, EXPECTED, VOTES, VOTERS = range(22, 22 + 5 * BARRIERS, BARRIERS)
    """For each barrier: the set of warps that wait there, and four counts of threads."""
    REPORTED = VOTERS + BARRIERS
    """Not 0 once a deadlock has been recorded as the launch's error."""
    WORDS = REPORTED + 1


def round_up(size: int, alignment: int) -> int:
    return (size + alignment - 1) & -alignment
