"""`make soak`: long and hostile runs against servers that it starts on loopback. Linux only."""

import argparse
import resource
import signal
import sys
from pathlib import Path

from tests.soak.bounded import check_bounded
from tests.soak.contract import check_fuzz, check_openapi, check_patterns
from tests.soak.endurance import check_added_tokens, check_endurance
from tests.soak.isolation import check_connections, check_slow_jobs
from tests.soak.overload import check_overload
from tests.soak.restarts import check_killed_worker, check_rolling_restart
from tests.soak.scaling import check_scaling

SCENARIOS = {
    scenario.__name__.removeprefix("check_"): scenario
    for scenario in (
        check_endurance,
        check_added_tokens,
        check_overload,
        check_bounded,
        check_slow_jobs,
        check_connections,
        check_scaling,
        check_rolling_restart,
        check_killed_worker,
        check_openapi,
        check_fuzz,
        check_patterns,
    )
}


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--corpora", type=Path, help="a directory of text, as for `make bench`")
    parser.add_argument("--requests", type=int, default=1_000_000, help="for `endurance`")
    parser.add_argument("--case", default="", help="a pattern for the cases to run, by title")
    parser.add_argument("--cap", action="store_true", help="for `bounded`: cap the server at 2 GiB")
    parser.add_argument("--memory-gib", type=int, default=4, help="the cap on each process")
    parser.add_argument("--minutes", type=int, default=15, help="the cap on each scenario")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (arguments.memory_gib << 30,) * 2)
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("a scenario ran out of time"))
    failures = 0
    for name in arguments.only:
        signal.alarm(60 * arguments.minutes)
        print(name, flush=True)
        for passed, finding in SCENARIOS[name](arguments):
            print(f"  {'ok  ' if passed else 'FAIL'} {finding}", flush=True)
            failures += not passed
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
