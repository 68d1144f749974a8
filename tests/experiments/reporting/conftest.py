import pandas as pd
import pytest

from tests.support.running import smoke, succeed

ILL = "=1+1 </script><img src=x onerror=alert(1)> *ill*"


@pytest.fixture(scope="package")
def ward(tmp_path_factory, hospitals):
    """The three clinics, with a class name that is code, a view that follows the class, and rows that go unused."""
    rows = pd.read_csv(hospitals)
    is_ill = rows["Diagnosis"] == "Edema"
    rows = rows.assign(
        File=[hospitals.parent / file for file in rows["File"]],
        Diagnosis=is_ill.map({True: ILL, False: "healthy"}),
        MRN=[f"Secret-{number}" for number in rows["MRN"]],
        Projection=(is_ill ^ (rows.index % 15 == 0)).map({True: "AP", False: "PA"}),
        Name=rows["Name"].where(rows.index == 50, ""),
        Consent=["no"] * 3 + ["yes"] * 117,
    )
    rows.loc[[10, 11], "Diagnosis"], rows.loc[12, "File"] = "", "missing.png"
    file = tmp_path_factory.mktemp("ward") / "ward.csv"
    rows.to_csv(file, index=False)
    return file


@pytest.fixture(scope="package")
def command(ward):
    def words(out, *options):
        chosen = ["--data.where.consent", "yes", "--data.skip_bad", "true", "--evaluation.by", "name"]
        return smoke("probe", ward, out, "--folds", 2, *chosen, *options)

    return words


@pytest.fixture(scope="package")
def run(tmp_path_factory, command):
    """A run of two folds on `ward`, and what it printed. Tests must not change it."""
    out = tmp_path_factory.mktemp("reviewed")
    return out, succeed(*command(out))
