"""Turn a traced function into machine code in this process."""

import hashlib
import inspect
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec

import llvmlite
import llvmlite.binding as llvm

from pronk.jit.cache import read_object, write_object
from pronk.jit.isa import Isa, current_isa, host_family
from pronk.jit.memory import Ptr
from pronk.jit.trace import PointerTo, Trace, Type, i64, tracing
from pronk.jit.values import Val

Shape = ParamSpec("Shape")
Body = Callable[..., None]

_PACKAGE = Path(__file__).parent.parent
_lock = threading.RLock()
_engines: list[Any] = []  # code lives as long as its engine


@dataclass(frozen=True)
class Kernel:
    """Machine code for `fn(args, item, scratch)`, which does one work item of one call."""

    name: str
    address: int
    parameters: tuple[Type | PointerTo, ...]


def kernel(*parameters: Type | PointerTo) -> Callable[[Callable[Shape, Body]], Callable[Shape, Kernel]]:
    """Turn `make(shape...) -> body(item, *args)` into `shape -> Kernel`, cached in memory and on disk.

    The shape must be hashable and have a `repr` that says all of it. The disk cache notices any change to the
    kernel's source file and to the modules of pronk that it imports, directly or not.
    """

    def decorate(make: Callable[Shape, Body]) -> Callable[Shape, Kernel]:
        compiled: dict[object, Kernel] = {}
        source_digest(Path(inspect.getfile(make)))  # now, while the files are still what was imported

        @wraps(make)
        def specialise(*args: Shape.args, **kwargs: Shape.kwargs) -> Kernel:
            isa = current_isa()
            shape = (isa.name, args, tuple(kwargs.items()))
            if shape not in compiled:
                address = compile_function(make, repr(shape), lambda: _unpack(make(*args, **kwargs), parameters), isa)
                compiled[shape] = Kernel(make.__name__, address, parameters)
            return compiled[shape]

        return specialise

    return decorate


def _unpack(body: Body, parameters: tuple[Type | PointerTo, ...]) -> None:
    """Each argument is reached through a pointer to its word, so that it can change without rebuilding a plan."""
    words = [Ptr(i64, "%args").pointer(n, i64) for n in range(len(parameters))]
    values = [
        word.pointer(0, kind.element) if isinstance(kind, PointerTo) else word.view(kind)[0]
        for word, kind in zip(words, parameters, strict=True)
    ]
    body(Val(i64, "%item"), *values)


def compile_function(source: Callable[..., object], variant: str, record: Callable[[], None], isa: Isa) -> int:
    """The address of the code that `record` traces. `source` and `variant` name it in the cache."""
    processor = (llvm.get_process_triple(), llvm.get_host_cpu_name(), isa, llvmlite.__version__)
    key = repr(
        (source.__module__, source.__qualname__, variant, processor, source_digest(Path(inspect.getfile(source))))
    )
    with _lock:
        if (code := read_object(key)) is None:
            machine = target_machine(isa)
            code = machine.emit_object(optimised(trace_module(record, isa), machine))
            write_object(key, code)
        return _link(code, isa)


def trace_module(record: Callable[[], None], isa: Isa) -> str:
    trace = Trace(isa)
    token = tracing.set(trace)
    try:
        record()
    finally:
        tracing.reset(token)
    tuned = f'"tune-cpu"="{llvm.get_host_cpu_name()}"' if isa.family == host_family() else ""
    return trace.module("ptr %args, i64 %item, ptr noalias align 64 %scratch", tuned)


def target_machine(isa: Isa, triple: str | None = None) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    # The first does nothing on the few that lack it. The second stops LLVM from splitting VNNI's 16-bit product in two.
    harmless = ["prfchw", "fast-dpwssd"] if isa.family == "x86" else []
    features = ",".join("+" + feature for feature in (*isa.features, *harmless))
    chosen = llvm.Target.from_triple(triple or llvm.get_process_triple())
    return chosen.create_target_machine(features=features, opt=2, jit=True)


def optimised(text: str, machine: Any) -> Any:
    """Only tidy up: the trace has already unrolled, vectorised and ordered everything."""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _link(code: bytes, isa: Isa) -> int:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address("kernel"))


@cache
def source_digest(path: Path) -> str:
    """Covers a source file and all of pronk that it imports."""
    found, waiting = {}, [path]
    while waiting:
        if (file := waiting.pop()) not in found:
            found[file], imports = _read_source(file)
            waiting += imports
    return hashlib.sha256(b"".join(found.values())).hexdigest()


@cache
def _read_source(path: Path) -> tuple[bytes, list[Path]]:
    text = path.read_bytes()
    imports = []
    for module, first_name in re.findall(r"^from pronk\.([\w.]+) import (\w*)", text.decode(), re.MULTILINE):
        stem = _PACKAGE.joinpath(*module.split("."))
        choices = (stem.with_suffix(".py"), stem / f"{first_name}.py", stem / "__init__.py")
        imports += [choice for choice in choices if choice.is_file()]
    return hashlib.sha256(text).digest(), imports
