"""Every module, and every public function, method and class, has a docstring. The source is parsed, not imported."""

import ast
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["datamodules", "experiments", "heads", "lightning_modules", "src/chestlab"]

# Methods that a library calls, and documents. They are exempt only in a class that inherits from a library's.
LIBRARY_HOOKS = {
    *("setup", "prepare_data", "train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader"),
    *("training_step", "validation_step", "test_step", "predict_step", "configure_optimizers"),
    *("forward", "train", "update", "compute", "reset", "state_dict", "load_state_dict"),
}


@cache
def modules_in(folder):
    """The syntax tree of each file. `src/chestlab` links to the other folders, which are checked on their own."""
    files = (ROOT / folder).glob("*.py" if folder == "src/chestlab" else "**/*.py")
    return {file.relative_to(ROOT).as_posix(): ast.parse(file.read_bytes()) for file in sorted(files)}


def classes_in(trees):
    return {node.name: node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}


def is_documented_by_base(method, owner, classes):
    for base in owner.bases:
        name = ast.unparse(base).partition("[")[0]
        if name not in classes:
            if name not in ("ABC", "NamedTuple", "Protocol") and (method in LIBRARY_HOOKS or method.startswith("on_")):
                return True
        elif any(
            isinstance(node, ast.FunctionDef) and node.name == method and ast.get_docstring(node)
            for node in classes[name].body
        ) or is_documented_by_base(method, classes[name], classes):
            return True
    return False


def public(nodes):
    return [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name[0] != "_"]


def undocumented(tree, classes):
    if not ast.get_docstring(tree):
        yield "the module"
    for node in public(tree.body):
        if not ast.get_docstring(node):
            yield node.name
        if isinstance(node, ast.ClassDef):
            for method in public(node.body):
                if not ast.get_docstring(method) and not is_documented_by_base(method.name, node, classes):
                    yield f"{node.name}.{method.name}"


@pytest.mark.parametrize("folder", FOLDERS)
def test_everything_public_has_a_docstring(folder):
    classes = classes_in(tree for one in FOLDERS for tree in modules_in(one).values())
    modules = modules_in(folder)
    assert modules
    assert [f"{file}: {name}" for file, tree in modules.items() for name in undocumented(tree, classes)] == []


def test_only_an_override_of_a_documented_method_or_of_a_hook_is_exempt():
    tree = ast.parse(
        """
def function(): ...
def _private(): ...
class Base(ABC):
    "Documented."
    def documented(self): "Documented."
    def bare(self): ...
    def setup(self): ...
class Child(Base):
    def documented(self): ...
    def bare(self): ...
class Data(LightningDataModule):
    "Documented."
    def setup(self): ...
    def own(self): ...
"""
    )
    missing = ["the module", "function", "Base.bare", "Base.setup", "Child", "Child.bare", "Data.own"]
    assert list(undocumented(tree, classes_in([tree]))) == missing
