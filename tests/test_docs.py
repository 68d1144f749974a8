"""The examples in the manual, run as they are written."""

import importlib
import re
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
from safetensors.torch import load_file

from chestlab.experiments.cli.commands_page import commands_page
from chestlab.experiments.commands.settings_page import settings_page
from tests.support.running import chestlab, succeed

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/guides" / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def desk(ct, second_ct, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("scans").symlink_to(ct)
    Path("slices").symlink_to(second_ct)


@pytest.mark.slow
def test_the_extending_page(desk):
    for language, text in blocks("extending.md"):
        if language == "sh":
            for command in text.replace("\\\n", "").splitlines():
                succeed(*shlex.split(command)[1:])
        else:
            Path(text.split("\n")[0].removeprefix("# ")).write_text(text)

    assert pd.read_csv("runs/mine/stages/finetune/history.csv")["val/confidence"].between(0.5, 1).tolist() == [True] * 3
    assert "val/confidence" in next(Path("runs/mine/logs/finetune").rglob("metrics.csv")).read_text()
    weights = load_file("runs/mine/model/weights.safetensors")
    assert weights["decisions.0.network.backbones.0.trunk.0.weight"].shape == (24, 3, 5, 5)
    assert weights["decisions.0.network.output.1.2.weight"].shape == (2, 32)
    assert len(pd.read_csv("mine.csv")) == 90
    pruned = load_file("runs/pruned/model/weights.safetensors")["decisions.0.network.output.1.weight"]
    assert (pruned == 0).any()
    assert pruned[pruned != 0].abs().min() >= 0.02

    del sys.modules["my_parts"]
    for words in (
        ["predict", "scans", "--out", "p.csv"],
        ["export", "--out", "m.onnx"],
        ["evaluate", "--data", "scans", "--out", "e"],
    ):
        assert "needs the class my_parts.SmallNet" in chestlab(words[0], "runs/mine", *words[1:]).err
    assert "my_parts" not in sys.modules
    succeed("export", "runs/mine", "--out", "m.onnx", "--trust")

    again = ["run", "mine.yaml", "--data", "scans", "--reuse", "runs/mine", "--out"]
    assert "reused from" in succeed(*again, "runs/same")
    Path("my_parts.py").write_text(Path("my_parts.py").read_text().replace("GELU", "Tanh"))
    assert "reused from" not in succeed(*again, "runs/edited")


@pytest.mark.slow
def test_the_python_page(desk):
    images = sorted(Path("scans").glob("*/**/*.png"))
    pd.DataFrame({"path": images, "label": [20 + index % 50 for index in range(len(images))]}).to_csv(
        "ages.csv", index=False
    )
    functions, names, number = {}, {}, {}
    for (_, text), scope in zip(blocks("python.md"), (functions, names, number), strict=True):
        exec(text, scope)  # each by itself, as a reader pastes it
    assert "predicted_low" in number["chestlab"].Predictor("runs/age").predict(images[0])
    assert functions["difference"].shared == functions["second"].results.test.n
    assert {"test/f1", "test/auc"} <= names["trainer"].callback_metrics.keys()
    succeed("evaluate", "runs/own", "--data", "scans", "--out", "scored")
    assert pd.read_csv("scored/predictions.csv")["id"].tolist() == names["data"].parts["test"].rows["id"].tolist()
    assert "trained on all" in chestlab("evaluate", "runs/own", "--data", "slices", "--out", "none").err
    succeed("export", "runs/own", "--out", "own.onnx")


@pytest.mark.parametrize(("name", "page"), [("commands", commands_page), ("settings", settings_page)])
def test_a_generated_page_is_current(name, page):
    assert (ROOT / f"docs/reference/{name}.md").read_text() == page(), "Run `make reference`."


@pytest.mark.parametrize(
    "package", ["chestlab", "chestlab.datamodules", "chestlab.heads", "chestlab.lightning_modules"]
)
def test_the_python_reference_has_every_public_name(package):
    documented = re.findall(r"^::: (\S+)", (ROOT / "docs/reference/python.md").read_text(), re.MULTILINE)
    assert {f"{package}.{name}" for name in importlib.import_module(package).__all__} <= set(documented)


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"
