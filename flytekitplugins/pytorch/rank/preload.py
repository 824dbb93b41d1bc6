"""Imports libraries in the fork server, and ensures in each rank that the program cannot observe that.

The imports at the start of a program are safe to preload, because none of its configuration precedes them. NumPy, torch
and torch's compiler are also imported speculatively, for programs that import them later or only through an optimizer.
A rank hides each speculative import until the program imports it, and then checks that no environment variable that the
library has read was changed in the meantime.
"""

import ctypes
import importlib.abc
import importlib.machinery
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from ..env_vars import PRELOAD
from ..rank_context import get_rank_context
from . import shutdown
from .environment import RANK_VARIABLES
from .library_patches import PACKAGES_READING_RANK

_CUDA_NOT_INITIALIZED = 3
_THREAD_POOL_PREFIXES = ("OMP_", "GOMP_", "MKL_", "OPENBLAS_")


@dataclass(frozen=True)
class _Library:
    packages: tuple[str, ...]  # Importing any of these counts as importing the library.
    variable_prefixes: tuple[str, ...]  # The variables that it reads on import. Reads from C cannot be tracked.

    def reads_variable(self, variable: str) -> bool:
        return variable.startswith(self.variable_prefixes) and not variable.startswith("TORCH_NCCL_")


_COMPILER = "torch._dynamo"
# Each imports the ones before it. Every optimizer imports `torch._dynamo`, which takes as long as torch itself.
SPECULATIVE_LIBRARIES = {
    "numpy": _Library(("numpy",), (*_THREAD_POOL_PREFIXES, "NPY_")),
    "torch": _Library(("torch",), (*_THREAD_POOL_PREFIXES, "TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_")),
    _COMPILER: _Library((_COMPILER, "torch._inductor"), ("TORCH_COMPILE", "TORCHDYNAMO", "TORCHINDUCTOR")),
}


@dataclass(frozen=True)
class PreloadPlan:
    imports: tuple[tuple[str, tuple[str, ...]], ...] = ()  # Modules, with the names that are imported from each.
    speculative_imports: tuple[str, ...] = ()
    source_variables: frozenset[str] = frozenset()  # The environment variables that the program's source sets.
    sdk_modules: tuple[str, ...] = ()  # The front end's modules. They are imported first, as in any pod.
    # Those that its modules set on import, to a value that depends on the rank.
    per_rank_variables: frozenset[str] = frozenset()
    names_optimizer: bool = False  # Whether the source names `torch.optim`.

    def without_unused_compiler(self) -> "PreloadPlan":
        """For a lone rank. The compiler takes 130 MB, and 35 more if the rank imports it after the fork."""
        names = (name for name in self.speculative_imports if name != _COMPILER or self.names_optimizer)
        return replace(self, speculative_imports=tuple(names))


@dataclass
class _SpeculativeImport:
    name: str
    modules: dict[str, ModuleType]
    read_variables: set[str]
    written_variables: dict[str, str]


@dataclass
class _HiddenModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The fork server fills `hidden`. In a rank, this is the import finder that exposes those modules on import."""

    hidden: list[_SpeculativeImport] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    reexec: Callable[[], None] | None = None
    exposed_modules: dict[str, ModuleType] = field(default_factory=dict)
    _lock: Any = field(default_factory=threading.Lock)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        real_spec = next(
            (speculative.modules[name].__spec__ for speculative in self.hidden if name in speculative.modules), None
        )
        if real_spec is None:
            return None
        spec = importlib.machinery.ModuleSpec(name, self, origin=real_spec.origin)
        spec.submodule_search_locations = real_spec.submodule_search_locations
        spec.has_location = real_spec.has_location
        return spec

    def exec_module(self, placeholder: ModuleType) -> None:
        """Replace `placeholder` in `sys.modules`. The import statement returns whatever is there afterwards."""
        with self._lock:
            while any(placeholder.__name__ in speculative.modules for speculative in self.hidden):
                self._expose(self.hidden[0])
                self.exposed_modules |= self.hidden.pop(0).modules
        sys.modules[placeholder.__name__] = self.exposed_modules[placeholder.__name__]

    def _expose(self, speculative: _SpeculativeImport) -> None:
        self.verify(speculative)
        sys.modules.update(speculative.modules)
        for parent, attribute, module in _iterate_package_attributes(speculative):
            setattr(parent, attribute, module)
        written_variables = {
            name: value for name, value in speculative.written_variables.items() if name not in os.environ
        }
        os.environ.update(written_variables)
        self.environment.update(written_variables)

    def verify(self, speculative: _SpeculativeImport) -> None:
        """Re-execute the rank, or raise, if a variable that `speculative` read on import has changed since."""
        changed_variables = {name for name, _ in os.environ.items() ^ self.environment.items()}
        if not (
            ignored_variables := sorted(
                name
                for name in changed_variables
                if name in speculative.read_variables or SPECULATIVE_LIBRARIES[speculative.name].reads_variable(name)
            )
        ):
            return
        # The task function has not started, so the rank can start again.
        if get_rank_context().importing_module and self.reexec:
            self.reexec()
        raise RuntimeError(
            f"{', '.join(ignored_variables)} was set while the task function ran, "
            f"but {speculative.name} was preloaded for this "
            "rank and would ignore it. Move it to the top of the task's module or to its environment variables, or "
            f"set {PRELOAD}=0 there."
        )


_finder = _HiddenModuleFinder()


def preload_modules(plan: PreloadPlan) -> PreloadPlan | None:
    """Import the modules of `plan`.

    If that makes this process unsafe to fork, return a smaller plan for a new server.
    """
    for loaded_count, (module, names) in enumerate(plan.imports):
        with _track_env_reads() as read_variables:
            try:
                __import__(module, fromlist=names)
            except Exception:  # The ranks will import it again, and report the error as their own.
                return replace(plan, imports=plan.imports[:loaded_count], speculative_imports=())
        if _is_unsafe_to_fork(read_variables):
            return replace(plan, imports=plan.imports[:loaded_count], speculative_imports=())
    for loaded_count, name in enumerate(plan.speculative_imports):
        if name in sys.modules and not _is_lazy(sys.modules[name]):
            continue
        speculative = _import_speculatively(name)
        if (
            speculative is None
            or _is_unsafe_to_fork(speculative.read_variables)
            or speculative.read_variables & plan.source_variables
        ):
            return replace(plan, speculative_imports=plan.speculative_imports[:loaded_count])
        _finder.hidden.append(speculative)
    shutdown.record_preloaded_modules()
    return None


def _import_speculatively(name: str) -> _SpeculativeImport | None:
    # torch._dynamo inspects every module, which would load the ones that flytekit imports lazily.
    lazy_modules = {key: sys.modules.pop(key) for key, module in list(sys.modules.items()) if _is_lazy(module)}
    modules_before, environment = set(sys.modules), dict(os.environ)
    with _track_env_reads() as read_variables:
        try:
            __import__(name)
        except Exception:
            return None
    sys.modules.update({key: module for key, module in lazy_modules.items() if key not in sys.modules})
    written_variables = {key: os.environ.pop(key) for key in set(os.environ) - set(environment)}
    packages = tuple(f"{package}." for package in SPECULATIVE_LIBRARIES[name].packages)
    # Submodules of an earlier speculative import are added to it, so that they are hidden and exposed together.
    new_modules = {key: sys.modules[key] for key in set(sys.modules) - modules_before}
    modules = {key: new_modules.pop(key) for key in list(new_modules) if f"{key}.".startswith(packages)}
    for earlier in _finder.hidden:
        earlier.modules |= {key: module for key, module in new_modules.items() if key.startswith(f"{earlier.name}.")}
    return _SpeculativeImport(name, modules, read_variables, written_variables)


def hide_speculative_imports(reexec: Callable[[], None]) -> None:
    """Call this in a new rank once it has its environment. `reexec` replaces the rank with a fresh interpreter."""
    _finder.environment, _finder.reexec = dict(os.environ), reexec
    for speculative in reversed(_finder.hidden):
        for parent, attribute, _ in _iterate_package_attributes(speculative):
            vars(parent).pop(attribute, None)
        for name in speculative.modules:
            sys.modules.pop(name, None)
    if _finder.hidden:
        sys.meta_path.insert(0, _finder)


@contextmanager
def guard_user_import(module: str) -> Iterator[None]:
    """Wrap a rank's import of the user's module. If that configures a preloaded library, the rank is re-executed."""
    context = get_rank_context()
    context.importing_module = module
    try:
        yield
        for speculative in _finder.hidden:
            _finder.verify(speculative)
    finally:
        context.importing_module = ""


def _iterate_package_attributes(speculative: _SpeculativeImport) -> Iterator[tuple[ModuleType, str, ModuleType]]:
    """Yield `(parent, name, module)`. `torch._dynamo` is also an attribute, and using it must count as an import."""
    for package in SPECULATIVE_LIBRARIES[speculative.name].packages:
        parent, _, attribute = package.rpartition(".")
        if parent and package in speculative.modules:
            yield sys.modules[parent], attribute, speculative.modules[package]


def _is_lazy(module: object) -> bool:
    return type(module).__module__ == "importlib.util"


@contextmanager
def _track_env_reads() -> Iterator[set[str]]:
    """Yield the variables that Python code reads in the block, except reads that `set_imported_rank` corrects."""
    read_variables: set[str] = set()
    original_class: Any = type(os.environ)

    class TrackingEnviron(original_class):
        def __getitem__(self, name: str) -> str:
            if name not in RANK_VARIABLES or _get_calling_package() not in PACKAGES_READING_RANK:
                read_variables.add(name)
            return super().__getitem__(name)

    # torch's default check for a GPU initializes CUDA, which does not survive a fork.
    nvml_check = {} if "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ else {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    os.environ.update(nvml_check)
    os.environ.__class__ = TrackingEnviron
    try:
        yield read_variables
    finally:
        os.environ.__class__ = original_class
        for name in nvml_check:
            del os.environ[name]


def _get_calling_package() -> str:
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    return next((name for name in packages if name not in ("flytekitplugins", "os", "collections")), "")


def _is_unsafe_to_fork(read_variables: set[str]) -> bool:
    """Return whether a library has read a rank's variable, started a thread or initialized CUDA."""
    other_threads = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    return (
        bool(read_variables & RANK_VARIABLES)
        or any(thread.is_alive() for thread in other_threads)
        or _is_cuda_initialized()
    )


def _is_cuda_initialized() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) != _CUDA_NOT_INITIALIZED)
