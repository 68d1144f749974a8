"""python -m benchmarks.contenders MODULE.FUNCTION WORKLOAD_JSON prints the function's figures as JSON."""

import json
import os
import sys
from importlib import import_module

from benchmarks.memory import peak_gb
from benchmarks.workload import Workload

module, function = sys.argv[1].split(".")
figures = getattr(import_module(f"benchmarks.contenders.{module}"), function)(Workload(**json.loads(sys.argv[2])))
figures["peak_gb"] = peak_gb()
if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
    figures["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
if os.environ.get("RANK", "0") == "0":
    print(f"\n{json.dumps(figures)}")
