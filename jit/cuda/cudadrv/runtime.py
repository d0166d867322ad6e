"""The version of CUDA. No runtime library is loaded, so it is the driver's."""

from __future__ import annotations

from bytewarp.cuda.cudadrv.driver import driver

get_version = driver.get_version


class runtime:
    get_version = staticmethod(driver.get_version)
