"""Time mlestat beside its peers, from NumPy arrays to estimates and standard errors.

The columns are the first call, the median repeat call, the peak memory of the process on top of the data, the
peer's repeat time over mlestat's, and the largest gap between the answers, in standard errors.
"""

import argparse
import sys

from benchmarks import harness
from benchmarks.cases import CASES, describe_machine, find_case

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}; all if none is given")
parser.add_argument("--alone", action="store_true", help="time mlestat only")

if __name__ == "__main__":
    arguments = parser.parse_args()
    platform, description = harness.in_fresh_process(describe_machine)
    print(description)
    met = []
    for name in arguments.names or [name for name, case in CASES.items() if case.device in ("any", platform)]:
        tools = list(CASES[name].tools)[: 1 if arguments.alone else None]
        met.append(harness.report(CASES[name], harness.run(find_case, name, tools)))
        sys.stdout.flush()
    sys.exit(not all(met))
