"""One rank: `python -m ranks TASK LIBRARY ARGUMENTS`."""

import json
import sys
from importlib import import_module

from . import RESULT_MARK

task, library, arguments = sys.argv[1:]
result = import_module(f".{task}", __package__).measure_all(library, **json.loads(arguments))

from .together import world  # noqa: E402  (it starts MPI, which one task has to time)

if world.rank == 0:
    print(RESULT_MARK + json.dumps(result), flush=True)
world.barrier()
