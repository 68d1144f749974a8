import shutil
import subprocess
import sys

import pytest

from tests.support.files import write_pictures
from tests.support.running import Job, chestlab, smoke, succeed, succeed_in_process


def refused(words, out):
    outcome = chestlab(*words)
    assert outcome.code == 1
    assert outcome.err.count("Error:") == 1
    assert not out.exists()
    return outcome.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stages.finetune.epoch", "3"], "stages.finetune.epoch: no such setting here. Did you mean 'epochs'?"),
        (["--stages.finetun.epochs", "3"], "no such stage; the recipe has moco_unlabeled"),
        (["--stages.moco", "null"], "no stage 'moco' to leave out"),
        (["--stages.finetune.epochs", "many"], "stages.finetune.epochs: should be a valid integer"),
        (["--stages.finetune.network.hiden", "3"], "Did you mean 'hidden'?"),
        (["--stages.finetune.nodes.lung.epochs", "3"], "names the node 'lung'"),
        (["--stages.finetune.batch_size", "64"], "An epoch would have no steps"),
        (["--stages.head.components", "40"], "only 32 features"),
        (["--stages.moco_target.backbone", "tiny_densenet"], "which no later stage uses"),
        (
            ["--stages", "{moco_unlabeled: null, moco_target: null, finetune: null, head: null}"],
            "one of kind classifier",
        ),
        (["--unlabelled", "x"], "unlabelled: no such setting here. Did you mean 'unlabeled'?"),
        (["--unlabeled", "nowhere"], "nowhere does not exist"),
        (["--split", "shuffled"], "'grouped' or 'random'"),
        (["--profile", "cpu"], "--profile is given twice, as smoke and as cpu"),
        (["--seed", "-1"], "seed: should be greater than or equal to 0"),
        (["--network.pretrained", "true"], "has no pretrained weights"),
        (["--network.checkpoint", "nowhere.ckpt"], "does not exist"),
        (["--tree", "[covid, flu]"], "class 'flu'"),
        (["--tree", "{covid: null, covid: null}"], "'covid' appears twice"),
        (["--evaluation.positive", "flu"], "positive class 'flu'"),
        (["--data.classes", "covid"], "only one class"),
        (["--reuse", "nowhere"], "not a run folder"),
        (["stray"], "Unexpected 'stray'"),
    ],
)
def test_a_bad_option_gets_one_message_and_leaves_no_folder(ct, tmp_path, options, message):
    assert message in refused(smoke("tsrnet", ct, tmp_path / "run", *options), tmp_path / "run")


def test_an_unknown_profile_is_refused():
    assert "no profile 'gpu', only cpu, full, smoke" in chestlab("run", "tsrnet", "--profile", "gpu").err


def test_all_mistyped_options_are_named_at_once(ct, tmp_path):
    error = refused(smoke("tsrnet", ct, tmp_path / "run", "--sed", "1", "--data.image_sise=3"), tmp_path / "run")
    assert "Did you mean 'seed'?" in error
    assert "Did you mean 'image_size'?" in error


def test_bad_data_gets_its_cause_named(ct, tmp_path):
    (tmp_path / "empty").mkdir()
    broken = shutil.copytree(ct, tmp_path / "broken")
    (broken / "covid/x.png").write_text("?")
    cases = {
        tmp_path / "missing": "does not exist",
        tmp_path / "empty": "No images in",
        write_pictures(tmp_path / "one", ["covid/1.png", "covid/2.png"]): "only one class",
        write_pictures(tmp_path / "flat", ["1.png"]): "no class folders",
        broken: "covid/x.png is not an image",
    }
    for data, message in cases.items():
        assert message in refused(smoke("tsrnet", data, tmp_path / "run"), tmp_path / "run")
    assert "inside the data" in refused(smoke("tsrnet", ct, ct / "run"), ct / "run")
    assert "no MoCo stage" in refused(smoke("finetune", ct, tmp_path / "run", "--unlabeled", ct), tmp_path / "run")
    assert "Did you mean 'tsrnet'?" in refused(smoke("tsnet", ct, tmp_path / "run"), tmp_path / "run")


def test_a_faulty_recipe_file_gets_its_line_named(ct, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: probe\nseed: 1\nseed: 2\n")
    assert "line 3: 'seed' appears twice" in refused(
        smoke(tmp_path / "mine.yaml", ct, tmp_path / "run"), tmp_path / "run"
    )


@pytest.mark.slow
def test_weights_that_cannot_be_downloaded_are_never_replaced_by_random_ones(ct, tmp_path):
    words = ["run", "probe", "--data", ct, "--out", tmp_path / "run"]
    with Job(words, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}) as job:
        assert job.finish() == 1
    assert "The pretrained weights of resnet50.tv_in1k could not be loaded" in job.log
    assert "Traceback" not in job.log
    assert not (tmp_path / "run").exists()


def test_a_folder_of_the_users_is_never_written_to(ct, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    assert "not a run folder" in chestlab(*smoke("probe", ct, tmp_path)).err
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_options_may_come_before_the_recipe_and_paths_are_taken_as_typed():
    printed = succeed("run", "--stages.head.hidden", "7", "probe", "--data", "/a #1: [b]", "--print-config")
    assert "hidden: 7" in printed
    assert "path: '/a #1: [b]'" in printed


def test_help_needs_no_heavy_import():
    code = "import sys, chestlab.experiments.cli; sys.exit(bool({'torch', 'pandas', 'sklearn'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_terminal_that_knows_only_ascii_still_gets_the_table(small_run):
    log = succeed_in_process(["compare", small_run, small_run], env={"PYTHONIOENCODING": "ascii"})
    assert "Accuracy" in log
