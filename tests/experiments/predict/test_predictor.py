import subprocess
import sys

# timm imports wandb wherever it can, so the only way to show that chestlab does not is to take wandb away.
PREDICT = """
import sys
sys.modules["wandb"] = None
import chestlab
print(len(chestlab.Predictor(sys.argv[1]).predict(sys.argv[2])), "pytorch_lightning" in sys.modules)
"""


def test_predicting_imports_neither_lightning_nor_wandb(small_run, ct):
    command = [sys.executable, "-c", PREDICT, small_run, next(ct.rglob("*.png"))]
    assert subprocess.check_output(command, text=True).split() == ["1", "False"]
