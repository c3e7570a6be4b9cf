"""CuTeDSL's kernels, as objects that it exports. CuTeDSL itself caches none, so each start compiles them all.

vLLM compiles one in a method of some module's object, from a dataclass `compile_key`. That object is the
variant's name, and the key's fields are its parameters.
"""

import dataclasses
import hashlib
import importlib
import inspect
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from cutlass import cute
from cutlass._mlir._mlir_libs import _cutlass_ir

from kiln_vllm.jit import archive
from kiln_vllm.jit.kernel_list import Variant

_ENTRY = "kernel"
# The host code that launches a kernel is for this level, which every server with a Hopper GPU has.
_HOST = {"host_triple": "x86_64-unknown-linux-gnu", "host_cpu": "x86-64-v2"}
_sources: set[str] = set()


class _ArchiveFirst:
    """In place of `cute.compile`, which can also be indexed with options."""

    def __init__(self, compiler: Any) -> None:
        self._compiler = compiler

    def __getitem__(self, options: Any) -> "_ArchiveFirst":
        return _ArchiveFirst(self._compiler[options])

    def __call__(self, function: Any, *arguments: Any, **options: Any) -> Any:
        name, variant = getattr(function, "__name__", type(function).__name__), _being_compiled()
        archive.note(variant or name)
        if variant:
            major, minor = torch.cuda.get_device_capability()
            if files := archive.take(_key(variant, function, 10 * major + minor)):
                with tempfile.NamedTemporaryFile(suffix=".o", buffering=0) as file:
                    file.write(files[".o"])
                    return cute.runtime.load_module(file.name, enable_tvm_ffi=True)[_ENTRY]
        archive.refuse_if_strict("CuTeDSL", name)
        archive.announce("CuTeDSL", name)
        return self._compiler(function, *arguments, **options)


def install() -> None:
    if not isinstance(cute.compile, _ArchiveFirst):
        cute.compile = _ArchiveFirst(cute.compile)


def _being_compiled() -> Variant | None:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner, key = frame.f_locals.get("self"), frame.f_locals.get("compile_key")
        if owner is not None and key is not None and dataclasses.is_dataclass(key):
            module = type(owner).__module__
            fields = {field.name: getattr(key, field.name) for field in dataclasses.fields(key)}
            plain = {
                name: str(each) if isinstance(each, torch.dtype) else each for name, each in fields.items()
            }
            names = [name for name, each in vars(sys.modules[module]).items() if each is owner]
            is_listable = names and all(isinstance(each, int | float | str | None) for each in plain.values())
            return Variant("cutedsl", f"{module}:{names[0]}", plain) if is_listable else None
    return None


def _files(variant: Variant, function: Any) -> list[str]:
    modules = {variant.name.partition(":")[0], function.__module__}
    return [inspect.getfile(sys.modules[module]) for module in sorted(modules)]


def _key(variant: Variant, function: Any, capability: int) -> str:
    texts = [Path(file).read_bytes() for file in _files(variant, function)]
    return hashlib.sha256(b"\0".join([f"{variant.text} {capability}".encode(), *texts])).hexdigest()


def find(variant: Variant) -> Any:
    module, _, name = variant.name.partition(":")
    return getattr(importlib.import_module(module), name)


def object_file(compiled: Any) -> bytes:
    """A compiled kernel and its host code, in the same bytes on any CPU.

    For TVM FFI, `export_to_c` refuses --host-target and writes code for the CPU that it runs on. So its last
    step is replaced by the writer of CuTeDSL's other exports, which takes a CPU.
    """
    with tempfile.NamedTemporaryFile(suffix=".o") as file:

        def write(module: Any, opt_level: int, **_: object) -> bytes:
            entry = f"__tvm_ffi_{_ENTRY}"
            _cutlass_ir._mlirExecutionEngine.dump_object_file_pic(
                module, file.name, entry, opt_level, **_HOST
            )
            return Path(file.name).read_bytes()

        with mock.patch.object(
            _cutlass_ir._aot_support, "export_module_to_bytes", side_effect=write
        ) as writer:
            compiled.export_to_c(file.name, function_name=_ENTRY)
        if not writer.called:
            raise RuntimeError("this CuTeDSL exports in another way, so its host code may follow this CPU")
        return Path(file.name).read_bytes()


def compile_variant(variant: Variant, capability: int) -> tuple[str, archive.Files]:
    owner = find(variant)
    fields = {
        name: getattr(torch, value.removeprefix("torch.")) if str(value).startswith("torch.") else value
        for name, value in variant.parameters.items()
    }
    compiler, made = cute.compile, []

    def export(function: Any, *arguments: Any, **options: Any) -> None:
        compiled = compiler(function, *arguments, **options, no_jit_engine=True)
        made.append((_key(variant, function, capability), {".o": object_file(compiled)}))
        _sources.update(_files(variant, function))

    with mock.patch.object(cute, "compile", export):
        owner.compile(owner.CompileKey(**fields))
    [only] = made
    return only


def sources() -> dict[str, int]:
    """Each file that the kernels compiled so far came from. All of it counts."""
    return dict.fromkeys(_sources, sys.maxsize)
