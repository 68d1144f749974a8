"""A hierarchy of classes. A flat classifier is the tree of depth one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from chestlab.errors import ChestlabError, did_you_mean

ROOT = "root"
_OPTIONAL = "?"


@dataclass(frozen=True)
class Node:
    """A class, if it has no children; otherwise a decision between its children."""

    name: str
    children: tuple["Node", ...] = ()

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all beneath it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def leaves(self) -> list[str]:
        """The names of the classes beneath this node."""
        return [node.name for node in self.walk() if not node.children]

    @property
    def decisions(self) -> list["Node"]:
        """The inner nodes, parents first."""
        return [node for node in self.walk() if node.children]

    @property
    def choices(self) -> list[str]:
        """The names of this node's children, in the order of its logits."""
        return [child.name for child in self.children]

    @property
    def choice_of_class(self) -> dict[str, str]:
        """For each class beneath this node, the name of the child that leads to it."""
        return {leaf: child.name for child in self.children for leaf in child.leaves}

    def to_list(self) -> list[Any]:
        """Return the tree as nested lists and mappings, which `build_tree` reads."""
        return [{child.name: child.to_list()} if child.children else child.name for child in self.children]


def build_tree(description: Any, classes: Sequence[str]) -> Node:
    """Build a tree of classes from its description in a recipe.

    A node that is left with one child decides nothing, and is replaced by that child.

    Args:
        description: Nested lists or mappings of names, or None for a flat tree. A class written `name?` is optional.
        classes: The classes that have samples.

    Returns:
        The root.

    Raises:
        ChestlabError: If a name occurs twice, a class is missing from the tree, or a part of the tree has no samples.
    """
    if description is None or len(classes) == 1:  # one output, as of a number, leaves nothing to arrange
        return Node(ROOT, tuple(map(Node, classes)))
    top = _children(ROOT, description)
    tree = Node(ROOT, top[0].children if len(top) == 1 and top[0].children else top)  # the root may be written out
    names = Counter(node.name.removesuffix(_OPTIONAL) for node in tree.walk() if node.children or node.name != ROOT)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ChestlabError(f"The tree names '{repeated[0]}' twice. Each class and each node may appear once.")
    tree = _pruned(tree, classes)
    if missing := [name for name in classes if name not in tree.leaves]:
        raise ChestlabError(
            f"The tree has no place for {', '.join(missing)}, which the data holds. "
            "Add it to the tree, or leave it out with --data.classes."
        )
    return Node(ROOT, tree.children)


def _children(parent: str, description: Any) -> tuple[Node, ...]:
    if isinstance(description, dict):
        nodes = [Node(str(k)) if v is None else Node(str(k), _children(str(k), v)) for k, v in description.items()]
    elif isinstance(description, list):
        nodes = [node for item in description for node in _children(parent, item)]
    else:
        nodes = [] if description is None else [Node(str(description))]
    if not nodes:
        raise ChestlabError(f"The tree's node '{parent}' has nothing beneath it, and so no samples.")
    return tuple(nodes)


def _pruned(node: Node, classes: Sequence[str]) -> Node:
    if not node.children:
        name = node.name.removesuffix(_OPTIONAL)
        if name not in classes:
            raise ChestlabError(
                f"The tree names the class '{name}', of which the data has no samples. "
                f"Its classes are {', '.join(classes)}.{did_you_mean(name, classes)}"
            )
        return Node(name)
    kept = [
        _pruned(child, classes)
        for child in node.children
        if child.children or not child.name.endswith(_OPTIONAL) or child.name.removesuffix(_OPTIONAL) in classes
    ]
    if not kept:
        raise ChestlabError(f"The tree's node '{node.name}' has no samples: the data lacks {', '.join(node.leaves)}.")
    return kept[0] if len(kept) == 1 else Node(node.name, tuple(kept))
