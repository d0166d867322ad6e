from types import FunctionType, ModuleType

import bytewarp as bw
from bytewarp.tracer.fingerprints import fingerprint
from bytewarp.tracer.reads import Reads


def test_every_device_name_has_a_fingerprint_of_its_own():
    exported = [getattr(bw, name) for name in bw.__all__]
    for module in [value for value in exported if isinstance(value, ModuleType)]:
        exported += [getattr(module, name) for name in getattr(module, "__all__", vars(module)) if name[0] != "_"]
    # A function is told apart by the reads of its code and cells.
    objects = {
        id(value): value
        for value in exported
        if type(value).__module__.startswith("bytewarp.") and not isinstance(value, FunctionType)
    }
    cached = [value for value in objects.values() if Reads([value]).recipe() is not None]
    assert len(cached) > 50
    assert all(any(value is axis for value in cached) for axis in (bw.thread_idx, bw.block_idx, bw.atomic.add))
    prints = [fingerprint(value) for value in cached]
    assert [text for text in prints if prints.count(text) > 1] == []
