"""What all contenders get alike. It imports nothing that a peer's environment lacks."""

from dataclasses import dataclass

INPUT_SIZE = 224
INPUT_BATCHES = 30
QUEUE_SIZE = 512
TEMPERATURE = 0.2
MOMENTUM = 0.999


@dataclass(frozen=True)
class Workload:
    data: str  # a folder of class folders
    scratch: str
    accelerator: str
    precision: str
    cores: int
    image_size: int  # for training; the input pipelines alone work at INPUT_SIZE
    batch_size: int
    steps: int  # timed, after as many to warm up
    compile: bool = False  # chestlab's training alone
