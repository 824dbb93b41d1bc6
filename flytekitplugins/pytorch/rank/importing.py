"""Imports the user's task in a rank, so that its module sees the rank's environment variables."""

import ast
import importlib
import inspect
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from cloudpickle import cloudpickle

from ..rank_context import get_rank_context


@dataclass(frozen=True)
class Script:
    """The caller's `__main__` module."""

    path: str
    module: str | None  # The module name, if it was started with `python -m`.
    class_ids: dict[str, str]

    @classmethod
    def from_main_module(cls) -> "Script | None":
        """Return None in a notebook, and for a package's `__main__.py`, which often has no main guard."""
        main = sys.modules["__main__"]
        module, path = main.__spec__.name if main.__spec__ else None, Path(vars(main).get("__file__") or "")
        if path.suffix == ".pyc" or not path.is_file() or path.stem == "__main__":
            return None
        classes = {
            name: value
            for name, value in vars(main).items()
            if inspect.isclass(value) and value.__module__ == "__main__"
        }
        return cls(
            str(path.resolve()),
            module,
            {name: cloudpickle._get_or_create_tracker_id(value) for name, value in classes.items()},
        )

    def run(self) -> ModuleType:
        """Run the script as `__main__`, so that Hydra, loggers and pickles see that name, but skip its main guard."""
        spec = find_spec(self.module) if self.module else None
        main = module_from_spec(spec) if spec else ModuleType("__main__")
        main.__name__, main.__file__, main.__loader__ = "__main__", self.path, SourceFileLoader("__main__", self.path)
        tree = ast.parse(Path(self.path).read_bytes(), self.path)
        for comparison in filter(is_main_guard, ast.walk(tree)):
            _RenameMainModule().visit(comparison)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        exec(compile(tree, self.path, "exec", dont_inherit=True), vars(main))
        # cloudpickle sends a script's class by value. Tracking its ID makes both processes unpickle it as their own
        # class.
        for name, class_id in self.class_ids.items():
            if inspect.isclass(script_class := vars(main).get(name)):
                cloudpickle._lookup_class_or_track(class_id, script_class)
        return main


def is_main_guard(node: ast.AST) -> bool:
    """Return whether `node` compares `__name__` itself with "__main__", or with a collection that has it."""
    operands = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
    values = [item for operand in operands for item in getattr(operand, "elts", [operand])]
    return any(isinstance(operand, ast.Name) and operand.id == "__name__" for operand in operands) and any(
        isinstance(value, ast.Constant) and value.value == "__main__" for value in values
    )


class _RenameMainModule(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.copy_location(ast.Constant("__mp_main__"), node) if node.id == "__name__" else node


@dataclass(frozen=True)
class ModuleAttribute:
    """An attribute of a module that each rank can import."""

    module: str
    name: str
    root: str | None = None
    script: Script | None = None

    def load(self) -> Any:
        add_to_sys_path(self.root)
        module = self.script.run() if self.script else importlib.import_module(self.module)
        return getattr(module, self.name)


def make_reference(module_name: str, name: str) -> ModuleAttribute | None:
    """Return a reference to the attribute `name`, or None if a rank cannot import it, as in a notebook."""
    if module_name == "__main__":
        script = Script.from_main_module()
        return ModuleAttribute("__main__", name, script=script) if script and _is_outside_guard(name, script) else None
    root = find_import_root(module_name)
    return ModuleAttribute(module_name, name, root) if root else None


def find_import_root(module: str) -> str | None:
    """Return the directory from which the loaded module `module` can be imported by its name."""
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "?").absolute().with_suffix("")
    path = path.parent if path.name == "__init__" else path
    components = tuple(module.split("."))
    return (
        str(path.parents[len(components) - 1])
        if path.parts[-len(components) :] == components and module != "__main__"
        else None
    )


def add_to_sys_path(root: str | None) -> None:
    """`pyflyte run` has `root` on the path only while it imports the file. Spawned DataLoader workers also need it."""
    if root and root not in sys.path:
        sys.path.insert(0, root)


def _is_outside_guard(name: str, script: Script) -> bool:
    """Return whether a top-level statement of `script` defines `name`. An indented statement may not run in a rank."""
    for statement in ast.parse(Path(script.path).read_bytes()).body:
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        if name in (vars(statement).get("name"), *(target.id for target in targets if isinstance(target, ast.Name))):
            return True
    return False


def reject_call_during_import() -> None:
    if module := get_rank_context().importing_module:
        raise RuntimeError(
            f"Each rank imports {module}, and importing it calls a PyTorch task. "
            'Put the call under `if __name__ == "__main__":`.'
        )
