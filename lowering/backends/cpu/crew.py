"""The native code with which threads share out a launch, so that none of them needs the GIL.

`void crew(i64 *job, i64 helpers)` takes the record that `runtime.launch.crew` lays out. With `helpers` below 0 it
serves for ever, as member `-helpers`. Otherwise it wakes that many servers, works beside them as member 0, and waits
for them. If the job says `watching`, it runs nothing, and soon returns with the number still at work in `owed`.

The units are cut into shares. A member begins with the same share in every launch, whose data its caches may still
hold, and then helps with the others. One member goes through them in order, so a block may wait for an earlier one.
"""

from __future__ import annotations

import functools
import platform
from typing import Any

_FIELDS = {"entry": 0, "parameters": 1, "launch": 2, "counters": 3, "units": 4, "chunk": 5, "shares": 6, "length": 7}
_FIELDS |= {"watching": 8, "owed": 9, "nanoseconds": 10, "wake": 16, "done": 32}
_ADDRESSES = "\n".join(f"%{name}.at = getelementptr i64, ptr %job, i64 {word}" for name, word in _FIELDS.items())
_SPINS = 8192
"""Some hundreds of microseconds. Launches in a row then wake no thread through the system."""
_PAUSE = "call void @llvm.x86.sse2.pause()" if platform.machine() == "x86_64" else ""

_SOURCE = f"""
declare void @llvm.x86.sse2.pause()
declare i32 @sem_post(ptr)
declare i32 @sem_trywait(ptr)
declare i32 @sem_wait(ptr)
declare i32 @timespec_get(ptr, i32)
declare i64 @llvm.smin.i64(i64, i64)

define internal i64 @now() {{
  %time = alloca [2 x i64]
  call i32 @timespec_get(ptr %time, i32 1)
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}}

define internal void @work(ptr %job, i64 %member) {{
start:
  {_ADDRESSES}
  %entry = load ptr, ptr %entry.at
  %parameters = load ptr, ptr %parameters.at
  %launch = load ptr, ptr %launch.at
  %counters = load ptr, ptr %counters.at
  %units = load i64, ptr %units.at
  %chunk = load i64, ptr %chunk.at
  %shares = load i64, ptr %shares.at
  %length = load i64, ptr %length.at
  %began = call i64 @now()
  br label %visit
visit:
  %visited = phi i64 [0, %start], [%onward, %leave]
  %turn = add i64 %member, %visited
  %share = urem i64 %turn, %shares
  %counter = getelementptr [16 x i64], ptr %counters, i64 %share
  %low = mul i64 %share, %length
  %limit = add i64 %low, %length
  %high = call i64 @llvm.smin.i64(i64 %limit, i64 %units)
  br label %take
take:
  %taken = atomicrmw add ptr %counter, i64 %chunk monotonic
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
  ret void
}}

define internal i32 @await(ptr %semaphore) {{
start:
  br label %try
try:
  %tries = phi i64 [0, %start], [%next, %missed]
  %status = call i32 @sem_trywait(ptr %semaphore)
  %good = icmp eq i32 %status, 0
  br i1 %good, label %end, label %missed
missed:
  {_PAUSE}
  %next = add i64 %tries, 1
  %again = icmp slt i64 %next, {_SPINS}
  br i1 %again, label %try, label %sleep
sleep:
  %woken = call i32 @sem_wait(ptr %semaphore)
  ret i32 %woken
end:
  ret i32 0
}}

; Posts or waits `count` times. A wait that a signal interrupts does not count.
define internal void @repeat(ptr %operation, ptr %semaphore, i64 %count) {{
start:
  br label %test
test:
  %done = phi i64 [0, %start], [%next, %once]
  %again = icmp slt i64 %done, %count
  br i1 %again, label %once, label %end
once:
  %status = call i32 %operation(ptr %semaphore)
  %good = icmp eq i32 %status, 0
  %step = zext i1 %good to i64
  %next = add i64 %done, %step
  br label %test
end:
  ret void
}}

define void @crew(ptr %job, i64 %helpers) {{
start:
  {_ADDRESSES}
  %serves = icmp slt i64 %helpers, 0
  br i1 %serves, label %serve, label %call
serve:
  call void @repeat(ptr @await, ptr %wake.at, i64 1)
  %member = sub i64 0, %helpers
  call void @work(ptr %job, i64 %member)
  call void @repeat(ptr @sem_post, ptr %done.at, i64 1)
  br label %serve
call:
  call void @repeat(ptr @sem_post, ptr %wake.at, i64 %helpers)
  %earlier = load i64, ptr %owed.at
  %called = add i64 %earlier, %helpers
  %watching = load i64, ptr %watching.at
  %leads = icmp eq i64 %watching, 0
  br i1 %leads, label %lead, label %watch
watch:
  %busy = phi i64 [%called, %call], [%left, %watch]
  %tries = phi i64 [0, %call], [%next, %watch]
  {_PAUSE}
  %answer = call i32 @sem_trywait(ptr %done.at)
  %back = icmp eq i32 %answer, 0
  %one = zext i1 %back to i64
  %left = sub i64 %busy, %one
  %next = add i64 %tries, 1
  %some = icmp sgt i64 %left, 0
  %patient = icmp slt i64 %next, {_SPINS}
  %again = and i1 %some, %patient
  br i1 %again, label %watch, label %end
lead:
  call void @work(ptr %job, i64 0)
  br label %recall
recall:  ; A server that has not woken by now would find no work, so it is not waited for.
  %owed = phi i64 [%called, %lead], [%fewer, %recall]
  %status = call i32 @sem_trywait(ptr %wake.at)
  %fewer = sub i64 %owed, 1
  %recalled = icmp eq i32 %status, 0
  br i1 %recalled, label %recall, label %join
join:
  call void @repeat(ptr @await, ptr %done.at, i64 %owed)
  br label %end
end:
  %remaining = phi i64 [%left, %watch], [0, %join]
  store i64 %remaining, ptr %owed.at
  ret void
}}
"""


@functools.cache
def load() -> Any:
    """Return the loaded code, which has an `address`. It needs Linux's semaphores."""
    from bytewarp.lowering.backends.cpu import machine

    code = machine.compile_object("\n".join([*machine.heading(), _SOURCE]), 1, False, lambda *_: None)
    return machine.Loaded(code, "crew", {})
