"""Record and replay: the launches that some host code made, as a list that runs again on other arrays.

A `Capture` notes each launch as it runs. A `Recording` holds those launches with every address as an offset into a
block: an argument, a result, or one block of temporaries. A `ReplayCache` finds the recording for a call.
"""

from bytewarp.core.replay.capture import (
    Capture,
    Diverged,
    Encode,
    Pointer,
    abort_recording,
    capturing,
    copy,
    is_set,
    repeat,
)

__all__ = ["Capture", "Diverged", "Encode", "Pointer", "abort_recording", "capturing", "copy", "is_set", "repeat"]
