"""The native half of the CPU worker pool, in which threads share out a launch without taking the GIL.

`runtime.launch.pool` lays out the records `Job` and `Member`, and passes the offsets of their fields to `load`.

    void serve(job, member)   runs that member's part of every launch, and never returns
    void start(job)           wakes the members, and works as member 0 if the job says `helping`
    void finish(job, spins)   waits a moment for the launch to end, and then clears `running`

The units are cut into one share for each member. A member begins with the same share in every launch, whose data its
caches may still hold, and then steals from the others. Each share goes in order, so a block may wait for an earlier
one. Threads sleep on CPython's locks, which need no GIL and exist on every system.
"""

from __future__ import annotations

import ctypes
import functools
import platform
from typing import Any

_PAUSE = "call void @llvm.x86.sse2.pause()" if platform.machine() in ("x86_64", "AMD64") else ""
_SLEEP_MICROSECONDS = 50_000  # On Windows a sleeping thread notices Ctrl-C only when its wait times out.

# `{job}` and `{member}` compute `%field.at` for each field of those records.
_SOURCE = """
declare void @llvm.x86.sse2.pause()
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @bytewarp_timespec_get(ptr, i32)
declare i64 @llvm.smin.i64(i64, i64)

define internal i64 @now() {{
  %time = alloca [2 x i64]
  call i32 @bytewarp_timespec_get(ptr %time, i32 1)
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i32, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %part = zext i32 %fraction to i64
  %now = add i64 %whole, %part
  ret i64 %now
}}

; Tries the lock `spins` times, and then sleeps on it for at most `timeout`. Returns whether it was taken.
define internal i1 @acquire(ptr %lock, i64 %spins, i64 %timeout) {{
start:
  br label %try
try:
  %tries = phi i64 [0, %start], [%next, %try]
  %spinning = icmp slt i64 %tries, %spins
  %wait = select i1 %spinning, i64 0, i64 %timeout
  %status = call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 %wait, i32 1)
  {pause}
  %next = add i64 %tries, 1
  %missed = icmp ne i32 %status, 1
  %again = and i1 %missed, %spinning
  br i1 %again, label %try, label %end
end:
  %taken = xor i1 %missed, true
  ret i1 %taken
}}

define internal void @work(ptr %job, i64 %own) {{
start:
  {job}
  %entry = load ptr, ptr %entry.at
  %parameters = load ptr, ptr %parameters.at
  %launch = load ptr, ptr %launch.at
  %units = load i64, ptr %units.at
  %chunk = load i64, ptr %chunk.at
  %shares = load i64, ptr %shares.at
  %length = load i64, ptr %share_length.at
  %began = call i64 @now()
  br label %visit
visit:
  %visited = phi i64 [0, %start], [%onward, %leave]
  %place = add i64 %own, %visited
  %index = urem i64 %place, %shares
  {member}
  %low = mul i64 %index, %length
  %limit = add i64 %low, %length
  %high = call i64 @llvm.smin.i64(i64 %limit, i64 %units)
  br label %take
take:
  %taken = atomicrmw add ptr %taken.at, i64 %chunk monotonic
  %first = add i64 %low, %taken
  %any = icmp slt i64 %first, %high
  br i1 %any, label %run, label %leave
run:
  %past = add i64 %first, %chunk
  %last = call i64 @llvm.smin.i64(i64 %past, i64 %high)
  call void %entry(ptr %parameters, ptr %launch, i64 %first, i64 %last)
  br label %take
leave:
  %onward = add i64 %visited, 1
  %others = icmp slt i64 %onward, %shares
  br i1 %others, label %visit, label %end
end:
  %ended = call i64 @now()
  %spent = sub i64 %ended, %began
  atomicrmw add ptr %nanoseconds.at, i64 %spent monotonic
  call void @leave(ptr %job)
  ret void
}}

; The first to run out of work calls off the members that have not woken yet. The last to leave releases `done`.
define internal void @leave(ptr %job) {{
start:
  {job}
  %shares = load i64, ptr %shares.at
  %done = load ptr, ptr %done.at
  %late = atomicrmw xchg ptr %exhausted.at, i64 1 monotonic
  %first = icmp eq i64 %late, 0
  br i1 %first, label %recall, label %count
recall:
  %index = phi i64 [0, %start], [%next, %recall]
  %before = phi i64 [1, %start], [%after, %recall]
  {member}
  %wake = load ptr, ptr %wake.at
  %recalled = call i1 @acquire(ptr %wake, i64 0, i64 0)
  %one = zext i1 %recalled to i64
  %after = add i64 %before, %one
  %next = add i64 %index, 1
  %more = icmp slt i64 %next, %shares
  br i1 %more, label %recall, label %count
count:
  %leaving = phi i64 [1, %start], [%after, %recall]
  %pending = atomicrmw sub ptr %pending.at, i64 %leaving acq_rel
  %last = icmp eq i64 %pending, %leaving
  br i1 %last, label %signal, label %end
signal:
  call void @PyThread_release_lock(ptr %done)
  br label %end
end:
  ret void
}}

define void @serve(ptr %job, i64 %index) {{
start:
  {job}
  {member}
  %wake = load ptr, ptr %wake.at
  br label %wait
wait:
  %spins = phi i64 [0, %start], [0, %wait], [%wanted, %run]
  %woken = call i1 @acquire(ptr %wake, i64 %spins, i64 -1)
  br i1 %woken, label %run, label %wait
run:
  %wanted = load i64, ptr %spins.at
  call void @work(ptr %job, i64 %index)
  br label %wait
}}

define void @start(ptr %job) {{
start:
  {job}
  %shares = load i64, ptr %shares.at
  %helping = load i64, ptr %helping.at
  store i64 1, ptr %running.at
  br label %test
test:
  %index = phi i64 [%helping, %start], [%next, %call]
  %more = icmp slt i64 %index, %shares
  br i1 %more, label %call, label %called
call:
  {member}
  %wake = load ptr, ptr %wake.at
  call void @PyThread_release_lock(ptr %wake)
  %next = add i64 %index, 1
  br label %test
called:
  %helps = icmp ne i64 %helping, 0
  br i1 %helps, label %help, label %end
help:
  call void @work(ptr %job, i64 0)
  br label %end
end:
  ret void
}}

define void @finish(ptr %job, i64 %spins) {{
  {job}
  %done = load ptr, ptr %done.at
  %over = call i1 @acquire(ptr %done, i64 %spins, i64 {sleep})
  %running = select i1 %over, i64 0, i64 1
  store i64 %running, ptr %running.at
  ret void
}}
"""


@functools.cache
def load(job: type[ctypes.Structure], member: type[ctypes.Structure]) -> Any:
    """Compile the code for these records. Indexing the result by a function's name gives its address."""
    from bytewarp.lowering.backends.cpu import machine

    def addresses(record: type[ctypes.Structure], base: str) -> str:
        offsets = {name: getattr(record, name).offset for name, *_ in record._fields_}
        return "\n".join(f"%{name}.at = getelementptr i8, ptr {base}, i64 {at}" for name, at in offsets.items())

    find_member = f"""%members = load ptr, ptr %members.at
        %member = getelementptr [{ctypes.sizeof(member)} x i8], ptr %members, i64 %index
        {addresses(member, "%member")}"""
    text = _SOURCE.format(job=addresses(job, "%job"), member=find_member, pause=_PAUSE, sleep=_SLEEP_MICROSECONDS)
    code = machine.compile_object("\n".join([*machine.heading(), text]), 0, False, lambda *_: None)
    names = "PyThread_acquire_lock_timed", "PyThread_release_lock"
    locks = {name: machine.address_of(ctypes.pythonapi[name]) for name in names}
    return machine.Loaded(code, "serve", locks, exports=("start", "finish"))
