"""Analyzes the user's source, without running it, to find what the fork server may import before the ranks start.

A library may be preloaded if the program imports it before any statement that could configure it. So the analysis
follows the program from its first line, into the user's own modules, the task function and any script that it runs, and
stops at the first statement that is not known to be free of side effects.
"""

import ast
import functools
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from ..rank.environment import RANK_VARIABLES
from ..rank.importing import is_main_guard
from ..rank.library_patches import PACKAGES_READING_RANK
from ..rank.preload import SPECULATIVE_LIBRARIES, PreloadPlan

# Slow to import, and fork-safe: `reinitialize_after_fork` reseeds all of their random state.
_PRELOADABLE_PACKAGES = {
    "torch",
    "numpy",
    "scipy",
    "sklearn",
    "pandas",
    "transformers",
    "accelerate",
    *PACKAGES_READING_RANK,
}
# These configure no other library, so a rank may import them after the preloaded ones.
_SIDE_EFFECT_FREE_PACKAGES = sys.stdlib_module_names | {
    *("flytekit", "flytekitplugins", "flyteidl", "kubernetes", "fsspec", "dataclasses_json", "mashumaro", "pydantic"),
    *("flyte", "flyteidl2"),
    *("typing_extensions", "click", "rich", "tqdm", "yaml", "psutil", "requests", "hydra", "omegaconf", "einops"),
    *("PIL", "matplotlib", "pyarrow", "torchvision", "torchaudio", "timm"),
    *("datasets", "evaluate", "huggingface_hub", "peft", "safetensors", "tokenizers"),
}
_SIDE_EFFECT_FREE_CALL = re.compile(
    r"(flyte|flytekit|flytekitplugins|kubernetes|typing|dataclasses|dataclasses_json|enum|functools|collections|pathlib"
    r"|datetime|re|os\.path|<constant>)\..*|os\.(getenv|getcwd|environ\.get)|logging\.getLogger|threading\.R?Lock"
    r"|(bool|int|float|str|list|tuple|set|frozenset|dict|range|len|min|max|print|property|staticmethod|classmethod)"
    r"|[\w.]+\.task"  # The decorator of a Flyte 2 environment.
)
_CHECKPOINTS = "flytekitplugins.pytorch.checkpoint"
_RUN_SCRIPT = "flytekitplugins.pytorch.run_script"
# Configuration by other means than environment variables. If the source has any, torch is not imported speculatively.
_OTHER_CONFIGURATION = re.compile(r"sys\.meta_path|logging\.(config\.\w+Config|setLoggerClass)|dotenv\.\w+")
_MAX_FILES = 500


def plan_for_task(module: str, name: str, root: str | None = None, script: str | None = None) -> PreloadPlan:
    """Return the plan for a task that ranks import from `module`, or from the caller's `script`."""
    analyzer = _SourceAnalyzer(module.partition(".")[0], root)
    file = analyzer.visit_file(Path(script), "") if script else analyzer.visit_module(module)
    function = file and next(
        (
            statement
            for statement in file.tree.body
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) and statement.name == name
        ),
        None,
    )
    if file and function:
        analyzer.visit_statements(function.body, file)
    return analyzer.build_plan()


def plan_for_copied_task(function: Callable[..., Any] | None) -> PreloadPlan:
    """Return the plan for a task that is pickled by value, as in a notebook. No rank runs the code around it."""
    analyzer = _SourceAnalyzer("", None)
    with suppress(OSError, TypeError, SyntaxError):  # The source is not available.
        source = textwrap.dedent(inspect.getsource(function))  # type: ignore[arg-type]
        analyzer.files[Path()] = _SourceFile(Path(), "", ast.parse(source))
        if analyzer.find_written_variables() == (set(), True):
            loaded = [name for name in sorted(_PRELOADABLE_PACKAGES) if type(sys.modules.get(name)) is type(sys)]
            analyzer.imports = [(name, ()) for name in loaded if _is_installed(name)]
    return analyzer.build_plan()


@dataclass
class _SourceFile:
    path: Path
    package: str
    tree: ast.Module

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    @functools.cached_property
    def _imported_names(self) -> dict[str, str]:
        imported_names: dict[str, str] = {}
        for node in self.nodes:
            if isinstance(node, ast.Import):
                imported_names |= {alias.asname: alias.name for alias in node.names if alias.asname}
            elif isinstance(node, ast.ImportFrom):
                imported_names |= {
                    alias.asname or alias.name: f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names
                }
        return imported_names

    @functools.cached_property
    def names_optimizer(self) -> bool:
        names = [*self._imported_names.values(), *(node.attr for node in self.nodes if isinstance(node, ast.Attribute))]
        return any("optim" in name.split(".") for name in names)

    def get_qualified_name(self, node: ast.AST) -> str:
        """Return the full name that an expression refers to, such as "os.environ.get", resolving import aliases."""
        match node:
            case ast.Name(id=name):
                return self._imported_names.get(name, name)
            case ast.Attribute(value=owner, attr=name):
                return f"{self.get_qualified_name(owner)}.{name}"
            case ast.Call(func=function):
                return self.get_qualified_name(function)
        return "<constant>" if isinstance(node, ast.Constant) else "?"

    def iterate_imports(self, node: ast.AST) -> Iterator[tuple[str, tuple[str, ...]]]:
        if isinstance(node, ast.Import):
            yield from ((alias.name, ()) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), self.package)
                yield module, tuple(alias.name for alias in node.names)

    def is_side_effect_free(self, node: ast.AST) -> bool:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                evaluated_nodes = [*node.bases, *node.body] if isinstance(node, ast.ClassDef) else [node.args]
                calls = [ast.Call(decorator, [decorator], []) for decorator in node.decorator_list]
                return all(map(self.is_side_effect_free, [*calls, *evaluated_nodes]))
            case ast.Import() | ast.ImportFrom():  # Nested in another statement, so it may not run.
                return False
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return False
            case ast.Call(func=function) if not _SIDE_EFFECT_FREE_CALL.fullmatch(self.get_qualified_name(function)):
                return False
            case ast.Call(func=function) if self.get_qualified_name(function) == _RUN_SCRIPT:
                return False
        return all(map(self.is_side_effect_free, ast.iter_child_nodes(node)))

    @functools.cached_property
    def per_rank_variables(self) -> set[str]:
        """The variables that this file sets on import to a computed value, if the file also reads its rank."""
        if not _get_string_constants(self.nodes) & RANK_VARIABLES and "get_world" not in self._imported_names:
            return set()
        names: set[str] = set()
        for statement in self.tree.body:
            nodes = list(ast.walk(statement))
            if not any(
                isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or is_main_guard(node) for node in nodes
            ):
                is_computed = any(isinstance(node, ast.JoinedStr | ast.BinOp | ast.IfExp) for node in nodes)
                is_computed |= sum(isinstance(node, ast.Name) for node in nodes) > 1
                names |= (
                    _get_string_constants([key for node in nodes for key in self.get_written_env_keys(node)])
                    if is_computed
                    else set()
                )
        return names

    def get_written_env_keys(self, node: ast.AST) -> Sequence[ast.expr | None]:
        """Return the expressions that name the variables which `node` sets or deletes. None means an unknown name."""
        match node:
            case ast.Subscript(value=owner, slice=key, ctx=ast.Store() | ast.Del()):
                if self.get_qualified_name(owner) in ("os.environ", "sys.modules"):
                    return [key if self.get_qualified_name(owner) == "os.environ" else None]
            case ast.AugAssign(target=owner, value=value) if self.get_qualified_name(owner) == "os.environ":
                return value.keys if isinstance(value, ast.Dict) else [None]
            case ast.Call(func=function, args=args, keywords=keywords):
                name = self.get_qualified_name(function)
                if name in ("os.environ.setdefault", "os.environ.pop", "os.putenv", "os.unsetenv"):
                    return args[:1]
                if name == "os.environ.update":
                    keys = [key for arg in args for key in (arg.keys if isinstance(arg, ast.Dict) else [None])]
                    return [*keys, *(ast.Constant(keyword.arg) if keyword.arg else None for keyword in keywords)]
            case ast.Attribute() | ast.Name() if _OTHER_CONFIGURATION.fullmatch(self.get_qualified_name(node)):
                return [None]
        return []


@dataclass
class _SourceAnalyzer:
    own_package: str  # Analyzed as the user's code even if it is installed.
    root: str | None
    imports: list[tuple[str, tuple[str, ...]]] = field(default_factory=list)
    files: dict[Path, _SourceFile] = field(default_factory=dict)
    per_rank_variables: set[str] = field(default_factory=set)
    # Whether the analysis has reached `run_script`, under which a main guard does run.
    is_in_script: bool = False
    is_side_effect_free_so_far: bool = True

    def build_plan(self) -> PreloadPlan:
        written_variables, is_complete = self.find_written_variables()
        loaded = {module.partition(".")[0] for module, _ in self.imports}
        loaded |= {"numpy"} if "torch" in loaded else set()
        speculative_imports = []
        for name, library in SPECULATIVE_LIBRARIES.items():
            # Hidden configuration is usually for torch, and rarely for its compiler. A rank detects it in both cases.
            may_have_hidden_configuration = not is_complete and "torch" not in loaded
            if name not in loaded and (
                may_have_hidden_configuration or any(map(library.reads_variable, written_variables))
            ):
                break
            speculative_imports.append(name)
        return PreloadPlan(
            tuple(dict.fromkeys(self.imports)),
            tuple(speculative_imports),
            frozenset(written_variables),
            per_rank_variables=frozenset(self.per_rank_variables),
            names_optimizer=any(file.names_optimizer for file in self.files.values()),
        )

    def find_written_variables(self) -> tuple[set[str], bool]:
        """Return the variables that the user's files may set, and whether the source names all of them literally."""
        self.is_side_effect_free_so_far, visited_count = False, 0
        keys: list[ast.AST | None] = []
        while visited_count < len(self.files):
            file, visited_count = list(self.files.values())[visited_count], visited_count + 1
            for node in file.nodes:
                keys += file.get_written_env_keys(node)
                self._visit_dependencies(node, file)
        names, is_complete = _get_string_constants(keys), all(isinstance(key, ast.Constant) for key in keys)
        if not is_complete:  # The names may be anywhere in the source, such as in a dict that a loop reads.
            constants = _get_string_constants([node for file in self.files.values() for node in file.nodes])
            names |= {
                constant
                for constant in constants
                if any(library.reads_variable(constant) for library in SPECULATIVE_LIBRARIES.values())
            }
        return names, is_complete

    def visit_statements(self, statements: Sequence[ast.stmt], file: _SourceFile) -> None:
        for statement in statements:
            if isinstance(statement, ast.If) and self._is_skipped(statement.test, file):
                self.visit_statements(statement.orelse, file)
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                self._visit_dependencies(statement, file)
            elif not file.is_side_effect_free(statement):
                call = statement.value if isinstance(statement, ast.Expr) else None
                if isinstance(call, ast.Call) and all(map(file.is_side_effect_free, call.args)):
                    self._visit_dependencies(call, file)
                self.is_side_effect_free_so_far = False

    def _is_skipped(self, test: ast.expr, file: _SourceFile) -> bool:
        is_guard = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq) and is_main_guard(test)
        return file.get_qualified_name(test) == "typing.TYPE_CHECKING" or (is_guard and not self.is_in_script)

    def _visit_dependencies(self, node: ast.AST, file: _SourceFile) -> None:
        """Visit the modules that `node` imports, or the script that it runs."""
        for module, names in file.iterate_imports(node):
            self.visit_module(module, names)
        if isinstance(node, ast.Call) and file.get_qualified_name(node.func) == _RUN_SCRIPT and node.args:
            self.is_in_script = True
            match node.args:
                case [ast.Constant("-m"), ast.Constant(str(module)), *_]:
                    self.root = os.getcwd()
                    self.visit_module(module, ("__main__",))
                case [script, *_] if path := _resolve_script_path(script, file):
                    self.root = str(path.parent)
                    self.visit_file(path, "")

    def visit_module(self, module: str, names: tuple[str, ...] = ()) -> _SourceFile | None:
        top_package = module.partition(".")[0]
        if top_package in _PRELOADABLE_PACKAGES and self.is_side_effect_free_so_far and _is_installed(top_package):
            self.imports.append((module, names))
            return None
        if module.startswith(_CHECKPOINTS) and self.is_side_effect_free_so_far:
            self.imports += [("torch", ()), (module, names)]
        if top_package in _SIDE_EFFECT_FREE_PACKAGES:
            return None
        spec = None
        with suppress(ImportError, ValueError):
            local_spec = PathFinder.find_spec(top_package, [self.root] if self.root else [])
            # A regular package takes precedence over a plain directory of its name, such as `wandb/` with logs.
            spec = local_spec if local_spec and local_spec.has_location else find_spec(top_package) or local_spec
        if (
            spec is None
            or top_package in _PRELOADABLE_PACKAGES
            or (top_package != self.own_package and _is_installed_at(spec))
        ):
            self.is_side_effect_free_so_far = False
            return None
        file = self._visit_spec(spec)
        for part in module.split(".")[1:]:
            spec = spec and _find_submodule(spec, part)
            file = self._visit_spec(spec) if spec else None
        for submodule_spec in filter(None, (spec and _find_submodule(spec, name) for name in names)):
            self._visit_spec(submodule_spec)
        return file

    def _visit_spec(self, spec: Any) -> _SourceFile | None:
        # A namespace package has no file.
        return self.visit_file(Path(spec.origin), spec.parent) if spec.has_location else None

    def visit_file(self, path: Path, package: str) -> _SourceFile | None:
        if path not in self.files:
            try:
                file = _parse(path, package, path.stat().st_mtime_ns) if len(self.files) < _MAX_FILES else None
            # A compiled module, or a syntax error that a rank will report.
            except (OSError, SyntaxError, ValueError):
                file = None
            if file is None:
                self.is_side_effect_free_so_far = False
                return None
            self.files[path] = file
            self.per_rank_variables |= file.per_rank_variables
            self.visit_statements(file.tree.body, file)
        return self.files[path]


@functools.lru_cache(_MAX_FILES)
def _parse(path: Path, package: str, modification_time: int) -> _SourceFile:
    return _SourceFile(path, package, ast.parse(path.read_bytes()))


def _get_string_constants(nodes: Sequence[ast.AST | None]) -> set[str]:
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _find_submodule(parent: Any, name: str) -> Any:
    # With the full name, Python would look for the imported parent of a namespace package.
    spec = PathFinder.find_spec(name, list(parent.submodule_search_locations or []))
    if spec:
        spec.name = f"{parent.name}.{name}"
    return spec


def _resolve_script_path(script: ast.expr, file: _SourceFile) -> Path | None:
    """Return the script's path if it is a literal, or is written relative to `__file__` in a common form."""
    if isinstance(script, ast.Constant) and isinstance(script.value, str):
        return Path(script.value).absolute()
    sibling_match = re.fullmatch(r"Path\(__file__\)\.(?:with_name\('(.+)'\)|parent / '(.+)')", ast.unparse(script))
    return file.path.parent / (sibling_match[1] or sibling_match[2]) if sibling_match else None


def _is_installed(package: str) -> bool:
    """An editable install does not count, because it may be edited between two tasks that share a server."""
    spec = PathFinder.find_spec(package)
    return spec is not None and _is_installed_at(spec)


def _is_installed_at(spec: Any) -> bool:
    return any("-packages" in location for location in [spec.origin or "", *(spec.submodule_search_locations or [])])
