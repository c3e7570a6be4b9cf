"""The few driver and NVML calls that the doctor needs. Importing torch would take longer than all checks."""

import ctypes
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_P2P_NVLINK = 2


class CallError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} returned error {code}")
        self.code = code


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    bus: str


def _call(library: ctypes.CDLL, function: str, *args: object) -> None:
    if code := getattr(library, function)(*args):
        raise CallError(function, code)


def _integer(library: ctypes.CDLL, function: str, *args: object) -> int:
    value = ctypes.c_int()
    _call(library, function, ctypes.byref(value), *args)
    return value.value


def _text(library: ctypes.CDLL, function: str, *args: object) -> str:
    value = ctypes.create_string_buffer(256)
    _call(library, function, value, len(value), *args)
    return value.value.decode(errors="replace")


class Driver:
    """Raises OSError if the loader finds no driver."""

    def __init__(self, library: str = "libcuda.so.1") -> None:
        self._cuda = ctypes.CDLL(library)

    def path(self) -> str:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        return next((line[line.index("/") :] for line in lines if "/libcuda.so" in line), "libcuda.so.1")

    def cuda_version(self) -> tuple[int, int]:
        number = _integer(self._cuda, "cuDriverGetVersion")
        return number // 1000, number % 1000 // 10

    def start(self) -> None:
        _call(self._cuda, "cuInit", 0)

    def gpus(self) -> list[Gpu]:
        count = _integer(self._cuda, "cuDeviceGetCount")
        return [self._gpu(_integer(self._cuda, "cuDeviceGet", index)) for index in range(count)]

    def _gpu(self, device: int) -> Gpu:
        major = _integer(self._cuda, "cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = _integer(self._cuda, "cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        name = _text(self._cuda, "cuDeviceGetName", device)
        return Gpu(name, (major, minor), _text(self._cuda, "cuDeviceGetPCIBusId", device))


class Nvml:
    """Raises OSError if the loader finds no NVML."""

    def __init__(self) -> None:
        self._nvml = ctypes.CDLL("libnvidia-ml.so.1")
        _call(self._nvml, "nvmlInit_v2")

    def _handle(self, gpu: Gpu) -> ctypes.c_void_p:
        # By bus, since NVML's numbers ignore CUDA_VISIBLE_DEVICES.
        handle = ctypes.c_void_p()
        _call(self._nvml, "nvmlDeviceGetHandleByPciBusId_v2", gpu.bus.encode(), ctypes.byref(handle))
        return handle

    def memory(self, gpu: Gpu) -> tuple[int, int]:
        """All its bytes, and the free ones."""
        memory = (ctypes.c_ulonglong * 3)()
        _call(self._nvml, "nvmlDeviceGetMemoryInfo", self._handle(gpu), memory)
        return memory[0], memory[1]

    def free_share(self, gpu: Gpu) -> float:
        total, free = self.memory(gpu)
        return free / total

    def unlinked_pairs(self, gpus: list[Gpu]) -> list[tuple[int, int]]:
        """The question that vLLM asks before it turns on its own all-reduce."""
        pairs = []
        for (i, one), (j, other) in combinations(enumerate(gpus), 2):
            status = ctypes.c_int()
            handles = self._handle(one), self._handle(other)
            _call(self._nvml, "nvmlDeviceGetP2PStatus", *handles, _P2P_NVLINK, ctypes.byref(status))
            if status.value:
                pairs.append((i, j))
        return pairs
