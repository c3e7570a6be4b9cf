"""Compile a listed Triton kernel here, as any other image would, and then ask for an unlisted one."""

import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from kiln.build import gpucode
from kiln.build.gpucode.listing import PRECOMPILED
from kiln_vllm.jit import archive, for_triton, kernel_list

listed = next(
    each for each in kernel_list.read([Path(sys.argv[1])]) if each.name.endswith(":_apply_write_kernel")
)
unlisted = replace(listed, parameters={**listed.parameters, "BLOCK_SIZE": "=64"})

key, files = for_triton.compile_variant(listed, 90)
with tempfile.NamedTemporaryFile() as file:
    archive.write(Path(file.name), archive.members(key, listed.label, files))
    here, shipped = (
        gpucode.scan(Path(path))["kernels"][listed.label] for path in (file.name, f"/{PRECOMPILED}")
    )

for_triton.install()
for_triton.compile_variant(unlisted, 90)
os.environ["KILN_STRICT_KERNELS"] = "1"
try:
    for_triton.compile_variant(unlisted, 90)
    refusal = None
except archive.NotInImage as error:
    refusal = str(error)
print(json.dumps({"here": here, "shipped": shipped, "refusal": refusal}))
