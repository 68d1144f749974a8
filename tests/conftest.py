import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from PIL import Image

from chestlab.datamodules.phantoms import write_ct_phantoms, write_xray_phantoms
from tests.support.running import smoke, succeed

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHESTLAB_CACHE", str(home / "cache"))
        patch.setenv("CHESTLAB_DATA", str(home / "sets"))
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home / "wandb"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_X_DISABLE_STATS", "true")
        yield


@pytest.fixture(scope="session")
def ct(tmp_path_factory):
    """90 slices of 30 patients. Tests must not change it."""
    return write_ct_phantoms(tmp_path_factory.mktemp("ct"), patients=15, slices=3, size=64)


@pytest.fixture(scope="session")
def second_ct(tmp_path_factory):
    return write_ct_phantoms(tmp_path_factory.mktemp("second_ct"), patients=10, slices=3, size=64, seed=1)


@pytest.fixture(scope="session")
def xray(tmp_path_factory):
    return write_xray_phantoms(tmp_path_factory.mktemp("xray"), patients=20, size=64)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("CHESTLAB_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set CHESTLAB_TEST_DATA to the folder of public data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    """A manifest of 120 X-rays from three clinics, of which South's are washed out. One patient went to two."""
    folder = write_xray_phantoms(
        tmp_path_factory.mktemp("hospitals"), patients=60, classes=["covid", "normal"], size=48
    )
    files = sorted(folder.rglob("*.png"), key=lambda file: file.parts[-2])
    rows = pd.DataFrame(
        {
            "File": [file.relative_to(folder) for file in files],
            "Diagnosis": ["Edema" if file.parts[-3] == "covid" else "No Edema" for file in files],
            "MRN": [*range(119), 0],
            "Clinic": np.repeat(["North", "East", "South"], 40),
            "Sex": ["F", "F", "m", "M"] * 30,
            "Age": [f"{20 + number // 2:03}Y" for number in range(120)],
            "Name": [f"Planted-Name-{number}" for number in range(120)],
        }
    )
    for file in rows["File"][80:]:
        Image.open(folder / file).point(lambda grey: 60 + 0.7 * grey).save(folder / file, compress_level=0)
    rows.to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's folder, whose models have really learned, and what it printed. Tests must not change it."""
    out = tmp_path_factory.mktemp("demo")
    return out, succeed("demo", "--out", out)


@pytest.fixture(scope="session")
def small_run(tmp_path_factory, ct):
    """`tsrnet` on `ct` with the smoke profile. Tests must not change it."""
    out = tmp_path_factory.mktemp("small_run")
    succeed(*smoke("tsrnet", ct, out))
    return out
