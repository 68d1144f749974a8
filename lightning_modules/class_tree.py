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
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def leaves(self) -> list[str]:
        return [node.name for node in self.walk() if not node.children]

    @property
    def decisions(self) -> list["Node"]:
        """The inner nodes, parents first."""
        return [node for node in self.walk() if node.children]

    @property
    def choices(self) -> list[str]:
        return [child.name for child in self.children]

    @property
    def choice_of_class(self) -> dict[str, str]:
        return {leaf: child.name for child in self.children for leaf in child.leaves}

    def to_list(self) -> list[Any]:
        """The form that `build_tree` reads."""
        return [{child.name: child.to_list()} if child.children else child.name for child in self.children]


def build_tree(description: Any, classes: Sequence[str]) -> Node:
    """Read nested lists or mappings of names, and check them against the `classes` that have samples.

    A class written `name?` is dropped where the data lacks it. A node left with one child decides nothing and is
    replaced by that child. No description at all gives the flat tree.
    """
    if description is None:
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
