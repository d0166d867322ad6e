# `make generate` writes this file from the export table and the declarations of the intrinsics.
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bytewarp import cpp as cpp
from bytewarp import cuda as cuda
from bytewarp import errors as errors
from bytewarp import extend as extend
from bytewarp import kernels as kernels
from bytewarp import tiles as tiles
from bytewarp import torch as torch
from bytewarp.acceleration.decorator import accelerate as accelerate
from bytewarp.acceleration.loops.nest import prange as prange
from bytewarp.acceleration.vectorize import vectorize as vectorize
from bytewarp.backward import gradients as gradients
from bytewarp.core.arguments.annotations import Const as Const
from bytewarp.core.arguments.notation import argument_type as argument_type
from bytewarp.core.decorator import kernel as kernel
from bytewarp.core.kernel import Kernel as Kernel
from bytewarp.core.tensor_map import TensorMap as TensorMap
from bytewarp.dtypes import bfloat16 as bfloat16
from bytewarp.dtypes import float8_e4m3fn as float8_e4m3fn
from bytewarp.dtypes import float8_e5m2 as float8_e5m2
from bytewarp.errors import CompileError as CompileError
from bytewarp.errors import Error as Error
from bytewarp.errors import KernelError as KernelError
from bytewarp.errors import LaunchError as LaunchError
from bytewarp.errors import PerformanceWarning as PerformanceWarning
from bytewarp.errors import PrecisionWarning as PrecisionWarning
from bytewarp.errors import SafetyError as SafetyError
from bytewarp.lowering.gradients.markers import derivative as derivative
from bytewarp.lowering.gradients.markers import stop_gradient as stop_gradient
from bytewarp.lowering.gradients.tangents import value_and_derivative as value_and_derivative
from bytewarp.lowering.passes import DEFAULT_PASSES as DEFAULT_PASSES
from bytewarp.lowering.safety.ownership import DisjointSlice as DisjointSlice
from bytewarp.lowering.safety.ownership import ThreadIndex as ThreadIndex
from bytewarp.lowering.safety.ownership import thread_index as thread_index
from bytewarp.lowering.safety.ownership import unsafe as unsafe
from bytewarp.runtime import Call as Call
from bytewarp.runtime import Device as Device
from bytewarp.runtime import DeviceArray as DeviceArray
from bytewarp.runtime import Event as Event
from bytewarp.runtime import Graph as Graph
from bytewarp.runtime import Stream as Stream
from bytewarp.runtime import asarray as asarray
from bytewarp.runtime import current_device as current_device
from bytewarp.runtime import current_stream as current_stream
from bytewarp.runtime import empty as empty
from bytewarp.runtime import get_device as get_device
from bytewarp.runtime import gpus as gpus
from bytewarp.runtime import pin as pin
from bytewarp.runtime import pinned as pinned
from bytewarp.runtime import set_device as set_device
from bytewarp.runtime import synchronize as synchronize
from bytewarp.runtime import to_device as to_device
from bytewarp.runtime import zeros as zeros
from bytewarp.tracer.library.compile_time import checked as checked
from bytewarp.tracer.library.compile_time import fastmath as fastmath
from bytewarp.tracer.library.compile_time import static_assert as static_assert
from bytewarp.tracer.library.compile_time import unroll as unroll
from bytewarp.tuning.tuner import autotune as autotune

__version__: str

class thread_idx:
    """The thread's place in its block: `.x`, `.y` and `.z`."""

    x: int
    y: int
    z: int

class block_idx:
    """The block's place in the grid: `.x`, `.y` and `.z`."""

    x: int
    y: int
    z: int

class block_dim:
    """The threads along each axis of a block: `.x`, `.y` and `.z`."""

    x: int
    y: int
    z: int

class grid_dim:
    """The blocks along each axis of the grid: `.x`, `.y` and `.z`."""

    x: int
    y: int
    z: int

def global_id(axis: int = 0) -> int:
    """Return the thread's place along an axis of the launch."""

def global_size(axis: int = 0) -> int:
    """Return the number of threads along an axis of the launch."""

def shared(shape: Any, dtype: DTypeLike, alignment: SupportsIndex = 16) -> NDArray[Any]:
    """Return an array that the threads of a block share. It starts as zeros, or with `boundscheck=False` as anything.

    The shape must be known at compile time. Each call names its own memory, which a loop reuses."""

def dynamic_shared(dtype: DTypeLike, shape: Any = None, offset: Any = 0) -> NDArray[Any]:
    """Return the shared memory that the launch asked for, from `offset` bytes on. It may exceed 48 KB.

    Without a shape, the array is 1-D and takes all that is left. Every call views the same memory, which starts
    as that of `shared` does."""

def local(shape: Any, dtype: DTypeLike) -> NDArray[Any]:
    """Return an array of the thread's own. It starts as zeros, or with `boundscheck=False` as anything.

    The shape must be known at compile time. If every index is too, the array lives in registers."""

def constant(values: Any) -> NDArray[Any]:
    """Return a global NumPy array as a read-only array in constant memory, which holds 64 KB.

    Constant memory is fastest when all lanes of a warp read the same element."""

def load(array: Any, index: Any, count: SupportsIndex = 1, cache: str | None = None) -> tuple[Any, ...]:
    """Return a tuple of `count` elements, from `array[index]` on along the last axis.

    Adjacent elements move up to 16 bytes at a time, and the first must be aligned to match: to 16 bytes for four
    float32. `cache` may be "all" (keep at every level), "l2" (bypass L1), "streaming" (read once), "last_use",
    "uncached" or "read_only" (the kernel never writes there)."""

def store(array: Any, index: Any, values: Any, cache: str | None = None) -> None:
    """Write a sequence of values, from `array[index]` on along the last axis, aligned as for `load`.

    `cache` may be "write_back", "l2" (bypass L1), "streaming" (not read again soon) or "write_through"."""

def prefetch(array: Any, index: Any) -> None:
    """Start to bring the cache line that holds `array[index]` into the L2 cache."""

class atomic:
    """Atomic operations on an element of an array in global or shared memory.

    Those that change the element return its old value. `order` is "relaxed", "acquire", "release", "acq_rel" or
    "seq_cst". `scope` names the threads for which the operation is atomic and ordered: "block", "cluster", "device" or
    "system". Elements have 16, 32 or 64 bits; where the hardware lacks an operation, it is a loop of `compare_and_swap`.
    Given an array as its value, as in `add(force, i, row)`, an operation applies to each element of the view in turn."""
    @staticmethod
    def add(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Add `value`. Each part of a complex number is atomic alone. In a GPU's global memory, float32 subnormals count as 0."""
    @staticmethod
    def sub(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Subtract `value`, as `add` adds."""
    @staticmethod
    def min(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Keep the lesser, where a NaN loses as in `numpy.fmin`."""
    @staticmethod
    def max(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Keep the greater, where a NaN loses as in `numpy.fmax`."""
    @staticmethod
    def and_(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Apply `&` with `value`."""
    @staticmethod
    def or_(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Apply `|` with `value`."""
    @staticmethod
    def xor(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Apply `^` with `value`."""
    @staticmethod
    def inc(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Count up, and from `value` on to 0."""
    @staticmethod
    def dec(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Count down, and from 0 on to `value`."""
    @staticmethod
    def exchange(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Write `value`."""
    @staticmethod
    def compare_and_swap(
        array: Any, index: Any, expected: Any, value: Any, order: str = "relaxed", scope: str = "device"
    ) -> Any:
        """Write `value` if the element has the same bits as `expected`."""
    @staticmethod
    def update(array: Any, index: Any, function: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Replace the element by `function(element)`, which may be called more than once."""
    @staticmethod
    def load(array: Any, index: Any, order: str = "relaxed", scope: str = "device") -> Any:
        """Return `array[index]`, read in one piece and afresh each time. The order cannot release."""
    @staticmethod
    def store(array: Any, index: Any, value: Any, order: str = "relaxed", scope: str = "device") -> None:
        """Write `array[index]` in one piece. The order cannot acquire."""

def fence(scope: str = "device", order: str = "seq_cst") -> None:
    """Order this thread's earlier accesses before its later ones, as the threads of a scope see them.

    `scope` is "block", "cluster", "device" or "system". `order` is "seq_cst", or the cheaper "acq_rel"."""

def sync_threads(barrier: Any = 0, threads: Any = None) -> None:
    """Wait for the block's other threads, and see all that they wrote before. One that has returned counts as arrived.

    A block has 16 barriers. With `threads`, a multiple of 32, the barrier is for that many threads in whole warps."""

def sync_any(predicate: Any, barrier: Any = 0, threads: Any = None) -> Any:
    """Wait as `sync_threads` does, and say whether the predicate is true in any thread."""

def sync_all(predicate: Any, barrier: Any = 0, threads: Any = None) -> Any:
    """Wait as `sync_threads` does, and say whether the predicate is true in every thread."""

def sync_count(predicate: Any, barrier: Any = 0, threads: Any = None) -> Any:
    """Wait as `sync_threads` does, and return the number of threads in which the predicate is true."""

def arrive(barrier: Any, threads: Any) -> None:
    """Count this warp towards a barrier for `threads` threads, and go on without waiting for it."""

class warp:
    """What the 32 lanes of a warp do together.

    `mask` is the set of lanes that take part. Each of them must make the same call with the same mask, unless it has
    returned or lies beyond the end of the block. A shuffle from a lane that does not take part gives an arbitrary value.
    An operator must be associative, and is applied in the order of the lanes. A result has the type that the operator
    gives, except that bools and integers below 32 bits are added as ints.

    Threads exchange numbers of one type. A variable that is a Python number on some paths and a NumPy scalar on others is
    sent as their common type. If that would round the Python number, as float32 does 0.1, it is sent as a Python float."""
    @staticmethod
    def lane() -> int:
        """Return the thread's place in its warp, from 0 to 31."""
    @staticmethod
    def index() -> int:
        """Return the warp's place in its block. All lanes must call it, which lets the compiler know that they agree."""
    @staticmethod
    def lanes_below() -> Any:
        """Return the lanes before this one, as a uint32."""
    @staticmethod
    def active_mask() -> Any:
        """Return the lanes that happen to run this line together with this one, as a uint32."""
    @staticmethod
    def sync(mask: SupportsIndex = 0xFFFFFFFF) -> None:
        """Wait for the other lanes, and see all that they wrote before."""
    @staticmethod
    def elect(mask: SupportsIndex = 0xFFFFFFFF) -> bool:
        """Return True in exactly one lane, the same one each time for one mask."""
    @staticmethod
    def shuffle(value: Any, lane: SupportsIndex, mask: SupportsIndex = 0xFFFFFFFF, width: SupportsIndex = 32) -> Any:
        """Return `value` as another lane has it. It may be a number, or a tuple or struct of numbers.

        `width` splits the warp into segments, within which `lane` counts, modulo the width."""
    @staticmethod
    def shuffle_up(value: Any, n: Any, mask: SupportsIndex = 0xFFFFFFFF, width: SupportsIndex = 32) -> Any:
        """Return `value` as the lane `n` below has it. The first `n` lanes of a segment keep their own."""
    @staticmethod
    def shuffle_down(value: Any, n: Any, mask: SupportsIndex = 0xFFFFFFFF, width: SupportsIndex = 32) -> Any:
        """Return `value` as the lane `n` above has it. The last `n` lanes of a segment keep their own."""
    @staticmethod
    def shuffle_xor(value: Any, n: Any, mask: SupportsIndex = 0xFFFFFFFF, width: SupportsIndex = 32) -> Any:
        """Return `value` as the lane `lane() ^ n` has it, unless that lane is in a later segment."""
    @staticmethod
    def ballot(predicate: Any, mask: SupportsIndex = 0xFFFFFFFF) -> Any:
        """Return the lanes in which the predicate is true, as a uint32."""
    @staticmethod
    def any(predicate: Any, mask: SupportsIndex = 0xFFFFFFFF) -> Any:
        """Say whether the predicate is true in any lane."""
    @staticmethod
    def all(predicate: Any, mask: SupportsIndex = 0xFFFFFFFF) -> Any:
        """Say whether it is true in every lane."""
    @staticmethod
    def match_any(value: Any, mask: SupportsIndex = 0xFFFFFFFF) -> Any:
        """Return the lanes in which a real number has the same bits as in this one, as a uint32."""
    @staticmethod
    def match_all(value: Any, mask: SupportsIndex = 0xFFFFFFFF) -> Any:
        """Say whether a real number has the same bits in every lane."""
    @staticmethod
    def redux(value: Any, operator: Any, mask: SupportsIndex = 0xFFFFFFFF) -> Any:
        """Combine an int32 or uint32 over the lanes in one instruction: "add", "min", "max", "and", "or" or "xor"."""
    @staticmethod
    def sum(value: Any, mask: SupportsIndex = 0xFFFFFFFF) -> Any:
        """Give each lane the sum of the lanes' values."""
    @staticmethod
    def reduce(value: Any, operator: Any, mask: SupportsIndex = 0xFFFFFFFF) -> Any:
        """Combine the lanes' values, and give each lane the result."""
    @staticmethod
    def scan(value: Any, operator: Any = ..., mask: SupportsIndex = 0xFFFFFFFF) -> Any:
        """Combine the values of the lanes up to and including this one."""
    @staticmethod
    def exclusive_scan(value: Any, operator: Any = ..., initial: Any = 0, mask: SupportsIndex = 0xFFFFFFFF) -> Any:
        """Combine `initial` and the values of the lanes before this one."""
    class Group:
        """The `size` consecutive lanes that this one is among, for a power of two up to 32.

        It has `size`, `rank` and `mask`, and as methods the warp's `sync`, shuffles, votes, reductions and scans, which
        count lanes from the group's first. The groups of a warp need not call them together."""

        size: int
        rank: int
        mask: Any
        def __init__(self, size: Any) -> None: ...
        def sync(self) -> None: ...
        def shuffle(self, value: Any, rank: SupportsIndex) -> Any: ...
        def shuffle_up(self, value: Any, n: Any) -> Any: ...
        def shuffle_down(self, value: Any, n: Any) -> Any: ...
        def shuffle_xor(self, value: Any, n: Any) -> Any: ...
        def ballot(self, predicate: Any) -> Any: ...
        def any(self, predicate: Any) -> Any: ...
        def all(self, predicate: Any) -> Any: ...
        def reduce(self, value: Any, operator: Any) -> Any: ...
        def sum(self, value: Any) -> Any: ...
        def scan(self, value: Any, operator: Any = ...) -> Any: ...
        def exclusive_scan(self, value: Any, operator: Any = ..., initial: Any = 0) -> Any: ...

class block:
    """What the threads of a block compute together.

    Every thread that has not returned must make the same call. A value may be a number, or a tuple or struct of numbers.
    An operator must be associative, and is applied in the order of the threads' ranks. Each call waits at barrier 0.
    A result has the type that the operator gives, except that bools and integers below 32 bits are added as ints.
    A number whose type depends on the path taken is sent as `warp` sends it."""
    @staticmethod
    def rank() -> int:
        """Return the thread's place in its block, counted along x first."""
    @staticmethod
    def size() -> int:
        """Return the number of threads in a block."""
    @staticmethod
    def sum(value: Any) -> Any:
        """Give each thread the sum of the threads' values."""
    @staticmethod
    def reduce(value: Any, operator: Any) -> Any:
        """Combine the threads' values, and give each thread the result."""
    @staticmethod
    def scan(value: Any, operator: Any = ...) -> Any:
        """Combine the values of the threads up to and including this one."""
    @staticmethod
    def exclusive_scan(value: Any, operator: Any = ..., initial: Any = 0) -> Any:
        """Combine `initial` and the values of the threads before this one."""

class cluster:
    """Blocks that run together and can reach each other's shared memory. `kernel(cluster=...)` gives their number."""
    @staticmethod
    def rank() -> int:
        """Return the block's place in its cluster."""
    @staticmethod
    def size() -> int:
        """Return the number of blocks in a cluster."""
    @staticmethod
    def index(axis: int = 0) -> int:
        """Return the cluster's place along an axis of the grid."""
    @staticmethod
    def count(axis: int = 0) -> int:
        """Return the number of clusters along an axis of the grid."""
    @staticmethod
    def sync() -> None:
        """Wait for all threads of the cluster, and see all that they wrote before."""
    @staticmethod
    def arrive(order: str = "release") -> None:
        """Arrive at the cluster's barrier, and go on. Each thread must `wait` before it arrives again.

        With the order "relaxed", the thread's earlier writes are not published."""
    @staticmethod
    def wait() -> None:
        """Wait until every thread of the cluster has arrived or returned, and see what they published."""
    @staticmethod
    def map(array: Any, rank: SupportsIndex) -> NDArray[Any]:
        """Return a shared array as the block of this rank has it.

        That block must have started and must not end during an access, so put a `sync` before the first and after the last."""

class grid:
    """What all the threads of a launch do together, and how one launch overlaps the next."""
    @staticmethod
    def sync() -> None:
        """Wait for every thread of the launch, and see all that they wrote before.

        The first thread of each block must take part; others may have returned. The launch becomes cooperative, so all its
        blocks must fit the device at once."""
    @staticmethod
    def wait_for_dependencies() -> None:
        """Wait until the kernel before this one in the stream has ended, and see all that it wrote.

        A `kernel(dependent=True)` may start early. Until this call, it must not touch memory that the earlier one uses."""
    @staticmethod
    def launch_dependents() -> None:
        """Let the next kernel start, if it is `dependent`, once each block has called this or ended."""

class fast:
    """The hardware's approximate float32 functions, each one or two instructions.

    They take and give float32, and treat subnormal numbers as 0. The CPU computes the accurate function instead."""
    @staticmethod
    def exp(x: Any) -> Any:
        """Return `e ** x`. Its error grows with `abs(x)`."""
    @staticmethod
    def exp2(x: Any) -> Any:
        """Return `2 ** x`."""
    @staticmethod
    def log(x: Any) -> Any:
        """Return the natural logarithm. Near 1 its error is absolute."""
    @staticmethod
    def log2(x: Any) -> Any:
        """Return the logarithm to base 2. Near 1 its error is absolute."""
    @staticmethod
    def pow(x: Any, y: Any) -> Any:
        """Return `x ** y`, for a positive `x`."""
    @staticmethod
    def sin(x: Any) -> Any:
        """Return the sine. Its error is absolute, and grows outside ±π."""
    @staticmethod
    def cos(x: Any) -> Any:
        """Return the cosine. Its error is absolute, and grows outside ±π."""
    @staticmethod
    def sincos(x: Any) -> tuple[Any, Any]:
        """Return the sine and the cosine."""
    @staticmethod
    def tanh(x: Any) -> Any:
        """Return the hyperbolic tangent, to about 11 bits."""
    @staticmethod
    def sqrt(x: Any) -> Any:
        """Return the square root."""
    @staticmethod
    def rsqrt(x: Any) -> Any:
        """Return `1 / sqrt(x)`."""
    @staticmethod
    def reciprocal(x: Any) -> Any:
        """Return `1 / x`."""
    @staticmethod
    def divide(x: Any, y: Any) -> Any:
        """Return `x / y`, for `abs(y)` up to `2 ** 126`."""
    @staticmethod
    def fma(x: Any, y: Any, z: Any) -> Any:
        """Return `x * y + z`, rounded once. This one is exact, and keeps subnormal numbers."""

class packed:
    """Arithmetic on two float16 or two bfloat16 numbers in one instruction.

    Each operand and each result is a pair, such as `bw.load(x, i, 2)` gives. Each result is rounded once."""
    @staticmethod
    def add(a: Any, b: Any) -> tuple[Any, ...]:
        """Return `a + b` for each half."""
    @staticmethod
    def subtract(a: Any, b: Any) -> tuple[Any, ...]:
        """Return `a - b` for each half."""
    @staticmethod
    def multiply(a: Any, b: Any) -> tuple[Any, ...]:
        """Return `a * b` for each half."""
    @staticmethod
    def fma(a: Any, b: Any, c: Any) -> tuple[Any, ...]:
        """Return `a * b + c` for each half."""
    @staticmethod
    def minimum(a: Any, b: Any) -> tuple[Any, ...]:
        """Return the lesser of each half, where a NaN loses."""
    @staticmethod
    def maximum(a: Any, b: Any) -> tuple[Any, ...]:
        """Return the greater of each half, where a NaN loses."""
    @staticmethod
    def convert(pair: Any, dtype: DTypeLike) -> tuple[Any, ...]:
        """Round two float32 numbers to float16 or bfloat16."""

class bits:
    """Operations on the bits of an integer, within its own width. A Python int has 64."""
    @staticmethod
    def popcount(value: Any) -> int:
        """Return the number of set bits."""
    @staticmethod
    def leading_zeros(value: Any) -> int:
        """Return the number of clear bits above the highest set one. For 0, that is the width."""
    @staticmethod
    def trailing_zeros(value: Any) -> int:
        """Return the number of clear bits below the lowest set one. For 0, that is the width."""
    @staticmethod
    def reverse(value: Any) -> Any:
        """Return the bits in the opposite order."""
    @staticmethod
    def multiply_high(a: Any, b: Any) -> Any:
        """Return the upper half of the full product."""
    @staticmethod
    def funnel_shift_left(high: Any, low: Any, count: SupportsIndex) -> Any:
        """Shift two joined 32-bit words left by `count % 32`, and return the upper one. With equal words it rotates."""
    @staticmethod
    def funnel_shift_right(high: Any, low: Any, count: SupportsIndex) -> Any:
        """Shift two joined 32-bit words right by `count % 32`, and return the lower one."""
    @staticmethod
    def permute(high: Any, low: Any, selector: Any) -> Any:
        """Pick four bytes from two joined 32-bit words, one for each hexadecimal digit of `selector`.

        Digits 0 to 3 name the bytes of `low`, and 4 to 7 those of `high`. Adding 8 fills the byte with its sign."""

def saturating_cast(value: Any, dtype: DTypeLike) -> Any:
    """Convert a real number as `astype` does, but give the dtype's least or greatest finite value for one beyond it.

    A NaN stays a NaN, or becomes the integer 0. For fp8, this is the hardware's own conversion."""

def unpack_float4(pair: Any) -> tuple[np.float32, np.float32]:
    """Return the two e2m1 numbers in an element of `torch.float4_e2m1fn_x2` or `uint8`, low bits first, as float32."""

def dp4a(a: Any, b: Any, total: Any = 0) -> Any:
    """Return `total` plus the dot product of four 8-bit integers with four others.

    `a` and `b` are each four int8 or four uint8, such as `bw.load(x, i, 4)` gives, or an int32 or uint32 whose bytes
    they are, the first lowest. The result wraps. It is a uint32 if both are unsigned, and otherwise an int32."""

def dp2a(a: Any, b: Any, total: Any = 0, high: Any = False) -> Any:
    """Return `total` plus the dot product of two 16-bit integers with the first two of four 8-bit ones.

    With `high`, it takes the last two. The arguments and the result are otherwise as for `dp4a`."""

class Philox:
    """A counter-based random generator. Each `(seed, stream)` has its own sequence, so use a stream for each thread.

    `words()`, `uniform()` and `normal()` each give a tuple of four numbers: uint32, float32 in [0, 1), and standard
    normal float32. `uniform(np.float64)` and `normal(np.float64)` give two numbers, from 53 random bits each.
    `offset` skips that many such calls. `Philox.generate(counter, key)` is the function beneath, from four and two
    uint32 to four. All of it works on the host too, with the same words."""
    def __init__(self, seed: Any, stream: Any = 0, offset: Any = 0) -> None: ...
    @staticmethod
    def generate(counter: Any, key: Any) -> tuple[Any, ...]: ...
    def words(self) -> tuple[Any, ...]: ...
    def uniform(self, dtype: DTypeLike = ...) -> tuple[Any, ...]: ...
    def normal(self, dtype: DTypeLike = ...) -> tuple[Any, ...]: ...

def clock() -> int:
    """Return the cycle count of the multiprocessor that runs this thread. On the CPU, a cycle is a nanosecond."""

def nanoseconds() -> int:
    """Return the time on a clock that all threads share. It may tick as seldom as once a microsecond."""

def sleep(nanoseconds: Any) -> None:
    """Give way to other warps for up to twice this long, and at most a millisecond. The CPU does not wait."""

def inline_ptx(text: Any, returns: Any = None, *operands: Any, sm: Any = 0, ptx: Any = 0) -> Any:
    """Run PTX instructions on the GPU. There is no CPU behaviour.

    `returns` is None, a dtype or a tuple of dtypes. In `text`, `$0`, `$1`, ... are the results and then the operands,
    each in a register of its own type. A bool is a predicate, and an array the address of its first element in its
    own state space. `sm=90, ptx=80` would say that the text needs sm_90 and PTX 8.0."""

class Tile:
    """A view of shared memory with a constant shape. `shared_tile` makes one.

    `tile[row, column]` is an element. Fewer indices, and constant slices, give a smaller tile. Run-time indices do
    not count from the end."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    swizzle: int | None
    nbytes: int
    def __getitem__(self, index: Any) -> Any: ...
    def __setitem__(self, index: Any, value: Any) -> None: ...
    def split(self, parts: Any, axis: int = 0) -> Any:
        """Cut an axis into equal parts. The result has a new first axis, which chooses a part."""
    @property
    def T(self) -> Any:
        """The same memory with the last two axes exchanged."""
    def __len__(self) -> int: ...

def shared_tile(shape: Any, dtype: DTypeLike, swizzle: Any = None) -> Tile:
    """Return a `Tile` of shared memory, one for each block. It starts as an array of `shared` does.

    With no swizzle it is a plain C-ordered array. A swizzle of 32, 64 or 128 bytes spreads the rows over the banks;
    16 gives the tensor cores' unpermuted layout."""

class MBarrier:
    """A barrier that goes through phases. One ends when its arrivals, and the bytes that they announced, are in."""
    def init(self, arrivals: Any) -> None:
        """Begin phase 0 of an mbarrier. Each phase takes this many arrivals. One thread does it, before a block's sync."""
    def invalidate(self) -> None:
        """End an mbarrier's life. It may then be initialised again."""
    def arrive(self, *, expect_bytes: Any = None, block: Any = None, scope: str = "block") -> None:
        """Arrive at an mbarrier, without waiting.

        With `expect_bytes` the phase also waits for that many more bytes of TMA loads. With `block` the barrier is that of
        the block of this rank in the cluster. Earlier writes become visible to the waiters in `scope`, "block" or
        "cluster"."""
    def test(self, parity: Any, *, scope: str = "block") -> bool:
        """Say whether the mbarrier's phase of this parity, 0 or 1, has completed."""
    def wait(self, parity: Any, *, scope: str = "block") -> None:
        """Wait until the phase of this parity has completed. A new barrier counts as having completed parity 1."""

def mbarrier() -> MBarrier:
    """Return an uninitialised `MBarrier`, one for each block."""

def mbarriers(count: SupportsIndex) -> Any:
    """Return a row of uninitialised `MBarrier`s, which a run-time index may choose among."""

def fence_mbarrier_init() -> None:
    """Make the mbarriers that this thread initialised known to the copy engine and, after a sync, to the cluster."""

class async_copy:
    """`cp.async`: each thread copies a few bytes from global to shared memory without passing them through registers."""
    @staticmethod
    def start(
        destination: Any,
        destination_index: Any,
        source: Any,
        source_index: Any,
        count: SupportsIndex,
        valid: Any = None,
    ) -> None:
        """Start to copy `count` elements, which take 4, 8 or 16 aligned bytes, from a global array to shared memory.

        The destination is a `Tile` or a shared array. With `valid`, only that many elements are read, or none if it is
        negative, and zeros take the place of the rest."""
    @staticmethod
    def commit() -> None:
        """Make a group of the copies that this thread has started since the last one."""
    @staticmethod
    def wait(pending: SupportsIndex = 0) -> None:
        """Wait for all of this thread's groups but the latest `pending`. Other threads see the data after a barrier."""
    @staticmethod
    def arrive(barrier: Any) -> None:
        """Arrive at an mbarrier once all the copies that this thread has started are complete."""

class tma:
    """The tensor memory accelerator: one thread has it copy a box of a `TensorMap` to or from a `Tile`."""
    @staticmethod
    def load(
        tile: Any, tensor_map: Any, corner: Any, barrier: Any, *, blocks: Any = None, cache: str | None = None
    ) -> None:
        """Start to copy the box at `corner` into a tile. Elements outside the array are zeros.

        The mbarrier is credited with `tile.nbytes`. With `blocks`, a sequence of ranks, the box goes to the same tile and
        barrier in each of those blocks of the cluster. `cache` is "evict_first" or "evict_last"."""
    @staticmethod
    def store(tensor_map: Any, corner: Any, tile: Any, *, cache: str | None = None) -> None:
        """Start to copy a tile to the box at `corner`. Elements outside the array are dropped.

        Each thread that wrote the tile must have called `fence`, before a barrier. `commit` and `wait` follow."""
    @staticmethod
    def reduce(tensor_map: Any, corner: Any, tile: Any, operation: Any = "add") -> None:
        """Like `store`, but combine each element atomically: "add", "min", "max", "and", "or", "xor", "inc" or "dec"."""
    @staticmethod
    def commit() -> None:
        """Make a group of the stores that this thread has started since the last one."""
    @staticmethod
    def wait(pending: SupportsIndex = 0, *, until: Any = "written") -> None:
        """Wait until all of this thread's groups but the latest `pending` are "written", or their tiles are "read"."""
    @staticmethod
    def fence() -> None:
        """Order this thread's accesses to shared memory before those of the copy engine and the tensor cores."""
    @staticmethod
    def prefetch(tensor_map: Any) -> None:
        """Fetch a tensor map's descriptor, so that the first copy does not wait for it."""

class wgmma:
    """`wgmma`: a warpgroup multiplies 64 rows asynchronously, into an accumulator in its registers."""
    class Accumulator:
        """64 rows of sums, spread over the threads of a warpgroup. They start as zeros.

        `values` is the tuple of this thread's share, and may be assigned. From a `multiply` until a `wait` that names the
        accumulator and covers that product, reading or assigning them is a compile error."""

        shape: tuple[int, int]
        dtype: np.dtype[Any]
        def __init__(self, columns: Any, dtype: DTypeLike = ...) -> None: ...
        @property
        def values(self) -> Any: ...
        @values.setter
        def values(self, sums: Any) -> None: ...
        def positions(self) -> Any:
            """Return the row and column of each of `values`."""

    @staticmethod
    def fence(*accumulators: Any) -> None:
        """Order earlier accesses to these accumulators and to A's registers before the products that follow."""
    @staticmethod
    def multiply(accumulator: Any, a: Any, b: Any, *, accumulate: Any = True) -> None:
        """Start to add `a @ b` to an `Accumulator`, or to overwrite it if `accumulate` is false.

        `b` is a swizzled `Tile` of K x N. `a` is one of 64 x K, or a `Fragment` that has, for each 32 bytes of K, the four
        registers that `mma` takes for the warp's 16 rows. float32 operands are read as tf32."""
    @staticmethod
    def commit() -> None:
        """Make a group of the products that the warpgroup has started since the last one."""
    @staticmethod
    def wait(pending: SupportsIndex = 0, *accumulators: Any) -> None:
        """Wait for all groups but the latest `pending`. Name the accumulators that are to be read afterwards."""

class tcgen05:
    """Blackwell's tensor cores, which keep their sums in a memory of their own. These assemble, but have not been run."""
    class TensorMemory:
        """128 rows of sums in the tensor cores' own memory. Using it before `allocate` or after `free` is an error."""

        shape: tuple[int, int]
        dtype: np.dtype[Any]
        def allocate(self) -> None:
            """Claim the columns. One whole warp does it, before a block's sync."""
        def free(self) -> None:
            """Give the columns back. The warp that allocated them must, before the kernel ends."""
        def load(self, column: Any, count: SupportsIndex) -> Any:
            """Return `count` adjacent elements, a power of two, of row `warpgroup.thread()`. The whole warp calls it."""
        def store(self, column: Any, values: Any) -> None:
            """Write the elements that `load` would return."""

    @staticmethod
    def tensor_memory(columns: Any, dtype: DTypeLike = ...) -> tcgen05.TensorMemory:
        """Return an unallocated `TensorMemory` of float32 or int32, one for each block."""
    @staticmethod
    def multiply(memory: Any, a: Any, b: Any, *, accumulate: Any = True, column: Any = 0) -> None:
        """Start to add `a @ b` to the N columns from `column`, or to overwrite them if `accumulate` is false.

        One thread calls it. `a` is a swizzled `Tile` of 128 x K, and `b` one of K x N, with N a multiple of 16."""
    @staticmethod
    def commit(barrier: Any) -> None:
        """Arrive at an mbarrier once all the products that this thread has started are complete."""
    @staticmethod
    def fence_before_sync() -> None:
        """Order this thread's earlier uses of tensor memory before its next barrier or arrival."""
    @staticmethod
    def fence_after_sync() -> None:
        """Order this thread's later uses of tensor memory after the barrier or wait that it has just passed."""

class warpgroup:
    """Warpgroups: four consecutive warps, which issue `wgmma` together and can trade registers with the others."""
    @staticmethod
    def index() -> int:
        """Return the warpgroup's place in its block. All lanes must call it, so that the compiler knows they agree."""
    @staticmethod
    def thread() -> int:
        """Return the thread's place in its warpgroup."""
    @staticmethod
    def release_registers(count: SupportsIndex) -> None:
        """Keep only `count` registers for each thread of the warpgroup, and leave the rest to the block (`setmaxnreg`).

        The kernel needs the options `block` or `max_threads`, and `min_blocks`, which fix the count at launch."""
    @staticmethod
    def claim_registers(count: SupportsIndex) -> None:
        """Wait until other warpgroups have released enough registers for each thread of this one to have `count`."""

class Fragment:
    """Elements of one dtype, packed into 32-bit registers with the first element lowest. It never changes.

    Indices and slices count registers, as `len` does, and `+` joins two fragments."""

    registers: tuple[np.uint32, ...]
    dtype: np.dtype[Any]
    @staticmethod
    def of(values: Any, dtype: DTypeLike | None = None) -> Fragment:
        """Return a `Fragment` of these numbers, converted to `dtype`. That defaults to the first number's own."""
    @property
    def values(self) -> Any:
        """The elements, as a tuple."""
    def __getitem__(self, index: Any) -> Any: ...
    def __add__(self, other: Any) -> Any: ...
    def __len__(self) -> int: ...

def load_matrix(source: Any, index: Any, count: SupportsIndex = 4, transpose: Any = False) -> Fragment:
    """Load 1, 2 or 4 matrices of 8 rows of 16 bytes from a `Tile` or a shared array, as a warp (`ldmatrix`).

    Lane `8 * m + r` gives the index of row `r` of matrix `m`. Register `m` of the `Fragment` in lane `l` gets the
    four bytes at `4 * (l % 4)` in row `l // 4` of that matrix, or of its transpose."""

def store_matrix(destination: Any, index: Any, fragment: Any, transpose: Any = False) -> None:
    """Store a `Fragment` of 1, 2 or 4 registers where `load_matrix` would have found it (`stmatrix`)."""

def mma(a: Any, b: Any, sums: Any) -> Any:
    """Return `a @ b + sums`, computed by the whole warp (`mma.sync`).

    A has 16 rows and B 8 columns, and K is 32 bytes. `a` is a `Fragment` of 4 registers, `b` one of 2, and `sums` are
    4 float32 numbers, or int32 for integer operands. float32 operands are read as tf32. For float64, the shape is
    8 x 8 x 4, `a` and `b` are plain numbers, and there are 2 sums. With a pair for `a` and 4 sums, it is two such
    products, one below the other. With two such pairs for `a` and a pair for `b`, K is 8. Each of these forms is one
    instruction on sm_90."""

def sparse_mma(a: Any, b: Any, sums: Any, metadata: Any, selector: Any = 0) -> Any:
    """Return `a @ b + sums` as `mma` does, for an A with two zeros in each run of four along a row (`mma.sp`).

    K is 64 bytes. `a` is a `Fragment` of 4 registers, which holds the other elements as `mma` takes a dense A, and `b`
    is one of 4. `metadata` is a 32-bit word of 2-bit fields, lowest first. Each is a stored element's place in its run,
    and the two of a run must increase. Lanes `4 * r` to `4 * r + 3` describe rows `r` and `r + 8`:

    - 16-bit elements: lane `4 * r + 2 * selector` describes the first half of K, and the next lane the second. The low
      16 bits are for row `r`. `selector` is 0 or 1.
    - float32: likewise, but one element of each two is zero. `0b0100` keeps the first and `0b1110` the second.
    - 8-bit elements: lanes `4 * r` and `4 * r + 1` describe the first half of K, in one row each, and the next two the
      second. `selector` is 0."""
