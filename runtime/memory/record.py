"""One element of a device array of records."""

from __future__ import annotations

from typing import Any

import numpy as np


class DeviceRecord(np.void):  # type: ignore[misc]
    """A NumPy record with the values that an element had when it was read. Assigning to a field writes to the device.

    A field that is an array is a view of the device's memory. The record is otherwise read-only, so no write is lost.
    """

    element: Any = None
    """The 0-d DeviceArray that it was read from, or None in a copy that NumPy made."""
    _host: Any = None

    @classmethod
    def of(cls, element: Any, host: Any) -> DeviceRecord:
        """Return the record for a 0-d DeviceArray, given a 0-d NumPy array with its value."""
        frozen = host.view(np.dtype((cls, host.dtype)))
        frozen.flags.writeable = False
        record: DeviceRecord = frozen[()]
        vars(record).update(element=element, _host=host)
        return record

    def __getitem__(self, key: Any) -> Any:
        name = self._field_name(key)
        if self.element is None or name is None:
            return super().__getitem__(key)
        host = self._host[name]
        if host.ndim:
            return self.element[name]
        return self.of(self.element[name], host) if host.dtype.names else host[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        name = self._field_name(key)
        if self.element is None or name is None:
            super().__setitem__(key, value)
        else:
            self.element[name] = value
            self._host[name] = value

    def __getattr__(self, name: str) -> Any:
        if self._field_name(name) is None:
            raise AttributeError(f"the record has no field {name!r}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if self._field_name(name) is None:
            raise AttributeError(f"the record has no field {name!r}")
        self[name] = value

    def _field_name(self, key: Any) -> str | None:
        names = self.dtype.names or ()
        if isinstance(key, (int, np.integer)):
            return names[key]
        return key if isinstance(key, str) and key in names else None
