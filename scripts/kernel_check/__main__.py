"""Compiles every Triton kernel and tiling for each compute capability, and holds it to that card's limits.

make check-kernels
make check-kernels ARGS="--capabilities 8.9 --cases 'experts/*'"
"""

import argparse
import fnmatch
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from scripts.kernel_check.cards import CARDS, Launch
from scripts.kernel_check.cases import CASES
from scripts.kernel_check.inventory import find_kernels
from scripts.kernel_check.worker import Result, run_case

ROOT = Path(__file__).resolve().parents[2]
# The backend chooses these kernels only for some capabilities.
_ONLY_FOR = {
    "pdserve.engine.backends.cuda.quantized.mxfp4_hopper._specialized_experts": {"9.0"},
    "pdserve.engine.backends.cuda.gated_gemm._gated_gemm": {"9.0"},
}


def run_in_new_process(capability: str, case: str) -> Result:
    """A new process knows no earlier card, and a compiler that aborts takes only its own case with it."""
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("forkserver")) as process:
        try:
            return process.submit(run_case, capability, case).result()
        except BrokenProcessPool:
            return Result(launches=set(), failure="The compiler ended its process.")


def run_all(capabilities: list[str], cases: list[str], jobs: int) -> tuple[dict[str, set[Launch]], list[str]]:
    """Returns the launches that each capability accepted, and a line for each case that failed."""
    multiprocessing.set_forkserver_preload([run_case.__module__])
    launches: dict[str, set[Launch]] = {capability: set() for capability in capabilities}
    failures = []
    threads = ThreadPoolExecutor(jobs)
    try:
        running = {
            threads.submit(run_in_new_process, capability, case): (capability, case)
            for case, capability in itertools.product(cases, capabilities)
        }
        for future in as_completed(running):
            capability, case = running[future]
            result = future.result()
            launches[capability] |= result.launches
            if result.failure:
                print(f"{capability:>5} {case}: FAILED\n{result.failure}", flush=True)
                failures.append(f"{capability} {case}: {result.failure.strip().splitlines()[-1]}")
            else:
                print(f"{capability:>5} {case}: {describe(result.launches)}", flush=True)
    finally:
        threads.shutdown(cancel_futures=True)
    return launches, failures


def describe(launches: set[Launch]) -> str:
    max_bytes = max((launch.shared_bytes for launch in launches), default=0)
    return f"{len(launches)} specializations, with up to {max_bytes:,} bytes of shared memory"


def find_uncovered(capability: str, launches: set[Launch]) -> list[str]:
    expected = {kernel for kernel in find_kernels(ROOT) if capability in _ONLY_FOR.get(kernel, CARDS)}
    return sorted(expected - {launch.kernel for launch in launches})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capabilities", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="PATTERN", help=f"of {', '.join(CASES)}")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compilers that run at once")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    for pattern in options.cases:
        if not fnmatch.filter(CASES, pattern):
            parser.error(f"no case matches {pattern!r}; --help lists them")
    cases = [case for case in CASES if any(fnmatch.fnmatch(case, pattern) for pattern in options.cases)]

    launches, failures = run_all(options.capabilities, cases, options.jobs)
    print()
    for capability, accepted in launches.items():
        card = CARDS[capability]
        print(f"{capability:>5} ({card.examples}; {card.shared_bytes:,} bytes): {describe(accepted)}")
        if len(cases) == len(CASES):
            failures += [f"{capability}: no case launched {kernel}" for kernel in find_uncovered(capability, accepted)]
    if failures:
        sys.exit("\n".join(["", "FAILED:", *sorted(failures)]))


if __name__ == "__main__":
    main()
