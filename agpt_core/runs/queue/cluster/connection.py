"""Connecting to a Dask scheduler, and probing its workers for their agpt version and devices."""

import asyncio
import logging
import os
import pkgutil
import platform
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

from agpt_core.base import VERSION
from agpt_core.base.errors import InputError
from agpt_core.base.fingerprint import package_fingerprint
from agpt_core.base.gpus import VISIBLE_GPUS, machine_gpus, visible_gpus

_TIMEOUT = 8


def package_version() -> str:
    """The version with a hash of the source, since two checkouts can share a version number."""
    return f"{VERSION}+{package_fingerprint()}"


def _version_probe() -> Callable[[], str]:
    # A nested function is pickled by value, so a worker without agpt can still run it.
    module = __name__

    def probe() -> str:
        try:
            installed = pkgutil.resolve_name(f"{module}:package_version")
        except (ImportError, AttributeError):
            return "no agpt, or an older one"
        return f"agpt {installed()}"

    return probe


async def _check_reachable(address: str) -> None:
    """A client that fails to start is slow and noisy to clean up, so try a bare connection."""
    from distributed import Security, comm

    tls = Security().get_connection_args("client")
    await (await comm.connect(address, timeout=_TIMEOUT, **tls)).close()


def connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "A cluster needs Dask.", 'In agpt\'s folder: pip install ".[cluster]"'
        ) from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        with ThreadPoolExecutor(1) as executor:  # a notebook already runs an event loop
            executor.submit(asyncio.run, _check_reachable(address)).result()
        with warnings.catch_warnings(action="ignore"):  # about mismatched library versions
            return Client(address, timeout=_TIMEOUT, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        hint = "Check that `dask scheduler` runs there, and the TLS settings if it has any."
        raise InputError(f"Cannot reach the scheduler at {address}: {error}.", hint) from None


def available_devices(dask_worker: Any) -> list[str]:
    """Runs on a Dask worker: the values of `train.device` that it supports, other than cpu."""
    if find_spec("torch") is None:
        return []
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return ["mps"]
    count = len(visible_gpus(machine_gpus(), os.environ.get(VISIBLE_GPUS)))
    count = count or int(dask_worker.state.total_resources.get("GPU", 0))
    return ["cuda", *(f"cuda:{number}" for number in range(count))] if count else []


def check_cluster(address: str) -> None:
    """Refuse workers that have other code. Those that join later are checked by each task."""
    with connect(address) as client:
        for worker, version in client.run(_version_probe(), on_error="ignore").items():
            if version != f"agpt {package_version()}":
                raise InputError(
                    f"The worker {worker} has {version}, and this machine agpt "
                    f"{package_version()}.",
                    "Install the same agpt on every machine, and restart the workers.",
                )
