"""What sets a peer up at its best, and says whether it is."""

import ctypes
import multiprocessing
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from platformdirs import user_cache_path

from agpt_core.base.machine import cpu_name, usable_cores

CACHE = user_cache_path("agpt") / "peers"
"""What the peers have compiled."""
_HOLD_OPENBLAS_BACK = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"
_OTHER_PEERS = "transformers", "sentencepiece", "pydivsufsort", "pyppmd"
_reported: dict[str, str] = {}
"""By `libraries` in the contenders' processes."""


def machine() -> str:
    """A virtual machine's name for its CPU often leaves out the generation, so add its numbers."""
    info: dict[str, str] = {}
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
        info = {key.strip(): value for key, _, value in (line.partition(": ") for line in lines)}
    facts = [f"{key} {info[key]}" for key in ("cpu family", "model") if key in info]
    flags = info.get("flags", "").split()
    facts += [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in flags]
    return f"{cpu_name()} ({', '.join(facts or [platform.machine()])}), {usable_cores()} cores"


@cache
def unlock_mkl() -> bool:
    """Let PyTorch's BLAS choose its kernels by the CPU's features. Call it before importing torch.

    MKL gives its best kernels to Intel's CPUs alone, and runs at under half speed on a Zen 5. A
    library that is loaded first answers its question about the vendor. On such a CPU this beats
    sending the dense layers to oneDNN, and it serves fused attention too.
    """
    if sys.platform != "linux" or "torch" in sys.modules:
        return False
    library = CACHE / "any_vendor.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        source = b"int mkl_serv_intel_cpu_true(void) { return 1; }"
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=source, check=True)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    return True


def _gflops(product: Callable[[], object]) -> float:
    """The best rate of a product of 512³."""
    times = []
    for _ in range(20):
        began = time.perf_counter()
        product()
        times.append(time.perf_counter() - began)
    return 2 * 512**3 / min(times) / 1e9


def libraries() -> dict[str, str]:
    """The version and kernel of each peer that has been used, and what holds it back."""
    import numpy as np
    from threadpoolctl import threadpool_info

    found = {name: version(name) for name in _OTHER_PEERS if name in sys.modules}
    square = np.ones((512, 512), np.float32)
    blas_rate = _gflops(lambda: square @ square)
    for pool in threadpool_info():
        if pool["user_api"] == "blas" and "numpy" in pool["filepath"]:
            about = f"{pool['internal_api']} {pool['version']}, {pool.get('architecture')} kernel"
            about += f", sgemm at {blas_rate:.0f} GFLOP/s on a thread"
            if names := [name for name in _HOLD_OPENBLAS_BACK if name in os.environ]:
                about += f". **Held back** by {' and '.join(names)}: run with `env -u NAME`"
            found["numpy's BLAS"] = about
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        tensor = torch.from_numpy(square)
        rate = _gflops(lambda: tensor @ tensor)
        built_with = [
            line.strip(" -").partition(" (")[0] for line in torch.__config__.show().split("\n")
        ]
        kernels = [line for line in built_with if "Math Kernel" in line or "MKL-DNN" in line]
        about = [torch.__version__, torch.backends.cpu.get_cpu_capability()]
        about += [line.partition("-Product")[0].removeprefix("Intel(R) ") for line in kernels]
        about += ["MKL's vendor check lifted"] * (
            torch.backends.mkl.is_available() and unlock_mkl()
        )
        found["PyTorch"] = f"{', '.join(about)}, sgemm at {rate:.0f} GFLOP/s on a thread"
        if rate < 0.75 * blas_rate:
            found["PyTorch"] += ". **Held back**: that is well under numpy's"
    if "jax" in sys.modules:
        found["JAX"] = (
            f"{version('jax')}, XLA of jaxlib {version('jaxlib')}, optax {version('optax')}"
        )
        if flags := os.environ.get("XLA_FLAGS"):
            found["JAX"] += f". **Perhaps held back** by XLA_FLAGS={flags}"
    return _reported | found


class Process:
    """A process for one library's contenders, pinned to `threads` cores.

    XLA sizes its thread pool once, and a library's idle threads spin, so none shares a process.
    A peer's keeps freed memory, since glibc would otherwise unmap large buffers after each step.
    """

    def __init__(self, threads: int, *, is_peer: bool) -> None:
        environment = {"OMP_NUM_THREADS": str(threads), "NPROC": str(threads)}
        if is_peer:
            environment |= {
                "MALLOC_TRIM_THRESHOLD_": str(2**32),
                "MALLOC_MMAP_THRESHOLD_": str(2**32),
                "OMP_PROC_BIND": "true",
                "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
                "TORCHINDUCTOR_COMPILE_THREADS": "1",
                "JAX_COMPILATION_CACHE_DIR": str(CACHE / "jax"),
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
                "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false",
                "JAX_PLATFORMS": "cpu",
            }
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, environment):
            self.submit(_set_up, threads, is_peer).result()

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        return self._pool.submit(function, *arguments)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        with self._pool:
            _reported.update(self.submit(libraries).result())


def _set_up(threads: int, is_peer: bool) -> None:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):  # macOS has none
        process.cpu_affinity(process.cpu_affinity()[-threads:])
    if is_peer:
        unlock_mkl()
