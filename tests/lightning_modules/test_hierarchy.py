import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chestlab.errors import ChestlabError
from chestlab.lightning_modules.class_tree import build_tree
from chestlab.lightning_modules.hierarchy import Hierarchy

CLASSES = ["covid", "normal", "viral"]
PAPER = ["normal", {"pneumonia": ["covid", "viral"]}]


def test_routing_decides_and_probabilities_are_products_along_the_path():
    logits = [torch.tensor([[0.4, 0.6], [0.7, 0.3]]).log(), torch.tensor([[0.55, 0.45], [1.0, 1e-30]]).log()]
    probability, predicted = Hierarchy(build_tree(PAPER, CLASSES), CLASSES)(logits)
    torch.testing.assert_close(probability, torch.tensor([[0.33, 0.4, 0.27], [0.3, 0.7, 0]]))
    assert [CLASSES[i] for i in predicted] == ["covid", "normal"]  # though the first's likeliest class is normal


@given(
    st.lists(
        st.recursive(st.none(), lambda inner: st.lists(inner, min_size=2, max_size=3), max_leaves=6),
        min_size=2,
        max_size=3,
    )
)
def test_any_tree_gives_a_distribution_and_follows_its_best_choices(shape):
    names, classes = iter(range(1000)), []

    def describe(part):
        if part is None:
            classes.append(f"class{next(names)}")
            return classes[-1]
        return {f"node{next(names)}": [describe(child) for child in part]}

    tree = build_tree([describe(part) for part in shape], classes)
    assert build_tree(tree.to_list(), classes) == tree
    torch.manual_seed(len(classes))
    logits = {node: torch.randn(1, len(node.children)) for node in tree.decisions}
    probability, predicted = Hierarchy(tree, classes)(list(logits.values()))
    node = tree
    while node.children:
        node = node.children[logits[node].argmax()]
    assert (classes[predicted], float(probability.sum())) == (node.name, pytest.approx(1))


def test_mappings_optional_classes_and_the_flat_tree():
    paper = build_tree(PAPER, CLASSES)
    assert build_tree({"normal": None, "pneumonia": {"covid": None, "other": ["viral", "opacity?"]}}, CLASSES) == paper
    assert build_tree({"root": PAPER}, CLASSES) == build_tree({"all": PAPER}, CLASSES) == paper
    assert build_tree(None, CLASSES) == build_tree(CLASSES, CLASSES)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (
            ["normal", {"ill": ["covid", "virus"]}],
            "class 'virus', of which the data has no samples.*Did you mean 'viral'",
        ),
        (["normal", "covid", {"ill": ["covid", "viral"]}], "'covid' twice"),
        (["normal", {"covid": ["covid", "viral"]}], "'covid' twice"),
        ([*CLASSES, {"rare": []}], "'rare' has nothing beneath it"),
        ([*CLASSES, {"rare": ["tb?"]}], "'rare' has no samples"),
        (["normal", "covid"], "no place for viral"),
    ],
)
def test_a_faulty_tree_is_refused_with_the_cause(tree, message):
    with pytest.raises(ChestlabError, match=message):
        build_tree(tree, CLASSES)
