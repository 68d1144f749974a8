"""python -m benchmarks.contenders MODULE.FUNCTION WORKLOAD_JSON prints figures, and again for each line of input."""

import json
import sys
from importlib import import_module

from benchmarks.workload import Workload, end_round

module, name = sys.argv[1].split(".")
function, workload = (
    getattr(import_module(f"benchmarks.contenders.{module}"), name),
    Workload(**json.loads(sys.argv[2])),
)
while True:
    end_round(function(workload))
