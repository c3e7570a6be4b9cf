"""Triton's kernels: found under Triton's own cache key, and compiled again from a variant's parameters.

A parameter is an argument's type, with a colon and Triton's hints if it is specialised (`*bf16:D`); a
constant, as `=` and its Python text or dtype; or a list of those. `+NAME` is an option of the compiler.
"""

import ast
import base64
import hashlib
import importlib
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import cache, jit

from kiln.formats.schema import Json
from kiln_vllm.jit import archive
from kiln_vllm.jit.kernel_list import Variant

Place = tuple[int, ...]

# Triton fills this in with the path of its own library.
_NOT_OPTIONS = ("extern_libs",)


class ArchiveFirst(cache.FileCacheManager):
    def get_group(self, filename: str) -> dict[str, str] | None:
        name = filename.removesuffix(".json")
        if files := archive.take(self.key):
            # Triton wants paths. They are written each time, so that nothing in the cache decides what runs.
            return {name + suffix: self.put(data, name + suffix) for suffix, data in files.items()}
        archive.refuse_if_strict("Triton", name)
        return super().get_group(filename)

    def get_file(self, filename: str) -> str | None:
        """Triton's launcher, which it would build with gcc. Its own key names the driver's folder."""
        if filename.startswith("cuda_utils."):
            source = Path(triton.__file__).parent / "backends/nvidia/driver.c"
            if files := archive.take(hashlib.sha256(source.read_bytes()).hexdigest()):
                return self.put(files[".so"], filename)
            archive.refuse_if_strict("Triton", "launcher")
        return super().get_file(filename)


def install() -> None:
    triton.knobs.cache.manager_class = ArchiveFirst
    triton.knobs.compilation.listener = _tell


def _tell(*, src: Any, metadata: Json, cache_hit: bool, **_: object) -> None:
    name = src.fn.__qualname__ if isinstance(src, ASTSource) else src.name
    if archive.is_listing():
        archive.note(describe(src, metadata) if _is_listable(src) else name)
    if not cache_hit:
        archive.announce("Triton", name)


def _is_listable(source: Any) -> bool:
    """Whether an import alone makes the function, and text can give its constants back."""
    if not isinstance(source, ASTSource) or "<locals>" in source.fn.__qualname__:
        return False
    try:
        for value in source.constants.values():
            _value(_text(value))
    except (SyntaxError, ValueError):
        return False
    return not source.fn.module.startswith("torch._inductor")


def describe(source: Any, metadata: Json) -> Variant:
    def parameter(kind: Any, place: Place) -> Any:
        if isinstance(kind, tuple):
            return [parameter(each, (*place, n)) for n, each in enumerate(kind)]
        if kind == "constexpr":
            return f"={_text(source.constants[place])}"
        hints = source.attrs.get(place)
        return kind if hints is None else f"{kind}:{'D' * bool(hints)}"

    parameters = {name: parameter(kind, (n,)) for n, (name, kind) in enumerate(source.signature.items())}
    backend = make_backend(metadata["target"])
    for name, usual in vars(backend.parse_options({})).items():
        value = metadata[name]
        if name not in _NOT_OPTIONS and (tuple(value) if isinstance(value, list) else value) != usual:
            parameters[f"+{name}"] = value
    return Variant("triton", f"{source.fn.module}:{source.fn.__qualname__}", parameters)


def find(variant: Variant) -> Any:
    cache.triton_key()  # which hashes all of Triton once, and not in each process that is forked from this
    importlib.import_module(variant.name.partition(":")[0])
    return jit._triton_jit_function_registry[variant.name]


def compile_variant(variant: Variant, capability: int) -> tuple[str, archive.Files]:
    function, target = find(variant), GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    constants: dict[Place, Any] = {}
    hints: dict[Place, Any] = {}

    def kind(parameter: Any, place: Place) -> Any:
        if isinstance(parameter, list):
            return tuple(kind(each, (*place, n)) for n, each in enumerate(parameter))
        if parameter.startswith("="):
            constants[place] = _value(parameter[1:])
            if len(place) == 1:  # as a launch has it, and the key holds
                hints[place] = []
            return "constexpr"
        name, is_specialised, letters = parameter.partition(":")
        if is_specialised:
            hints[place] = backend.parse_attr(letters)
        return name

    options = {name[1:]: value for name, value in variant.parameters.items() if name.startswith("+")}
    if differing := (variant.parameters.keys() - {f"+{name}" for name in options}) ^ set(function.arg_names):
        raise ValueError(f"its arguments have changed: {', '.join(sorted(differing))}")
    signature = {name: kind(variant.parameters[name], (n,)) for n, name in enumerate(function.arg_names)}
    kernel = triton.compile(ASTSource(function, signature, constants, hints), target, options)
    files = {Path(path).suffix: Path(path).read_bytes() for path in kernel.metadata_group.values()}
    key = base64.b32encode(bytes.fromhex(kernel.hash)).decode().rstrip("=")
    return key, {suffix: files[suffix] for suffix in (".cubin", ".json")}


def sources() -> dict[str, int]:
    """Each file that the kernels compiled so far came from, and the last line that they took."""
    used = [each for each in jit._triton_jit_function_registry.values() if each.hash]
    return dict(sorted((each.file_name, each.starting_line_number + len(each.raw_src) - 1) for each in used))


def _text(value: Any) -> str:
    if isinstance(value, tl.constexpr):
        return f"constexpr {_text(value.value)}"
    return str(value) if isinstance(value, tl.dtype) else repr(value)


def _value(text: str) -> Any:
    if text.startswith("constexpr "):
        return tl.constexpr(_value(text.removeprefix("constexpr ")))
    if text in ("inf", "-inf"):
        return float(text)
    return tl.dtype(text) if tl.dtype.is_dtype(text) else ast.literal_eval(text)
