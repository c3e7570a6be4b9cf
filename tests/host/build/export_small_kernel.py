"""Print the hashes of one small CuTeDSL kernel, as CuTeDSL exports it and as kiln does."""

import hashlib
import sys
from pathlib import Path
from types import ModuleType

import cutlass
from cutlass import cute


@cute.kernel
def add_one(values: cute.Tensor):
    thread, _, _ = cute.arch.thread_idx()
    values[thread] = values[thread] + 1.0


@cute.jit
def launch(values: cute.Tensor):
    add_one(values).launch(grid=(1, 1, 1), block=(32, 1, 1))


values = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (32,))
compiled = cute.compile(launch, values, options="--enable-tvm-ffi", no_jit_engine=True)
compiled.export_to_c("own.o", function_name="kernel")

sys.modules["torch"] = ModuleType(
    "torch"
)  # which the export does not use, and an emulator takes a minute to import
from kiln_vllm.jit import for_cutedsl  # noqa: E402

for data in Path("own.o").read_bytes(), for_cutedsl.object_file(compiled):
    print(hashlib.sha256(data).hexdigest())
