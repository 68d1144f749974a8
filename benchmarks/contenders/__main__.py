"""python -m benchmarks.contenders MODULE.FUNCTION WORKLOAD_JSON prints the function's figures as JSON."""

import json
import os
import resource
import sys
from importlib import import_module

from benchmarks.workload import Workload

module, function = sys.argv[1].split(".")
figures = getattr(import_module(f"benchmarks.contenders.{module}"), function)(Workload(**json.loads(sys.argv[2])))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
figures["peak_gb"] = peak / 1e9
if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
    figures["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
if os.environ.get("RANK", "0") == "0":
    print(f"\n{json.dumps(figures)}")
