"""Runs the benchmarks, and writes each one's figures into the docs."""

import argparse
import time

from benchmarks import batches, limits, merging, overhead, overload, page, peers, replica, routing, start
from benchmarks.setup import Setup, log

PARTS = {
    "peers-hybrid": peers.hybrid,
    "peers-attention": peers.attention_only,
    "routing-real": routing.real,
    "routing-simulated": routing.simulated,
    "overhead": overhead.measure,
    "batch-route": batches.route,
    "batch-engine": batches.transformers_engine,
    "merging-speed": merging.speed,
    "merging-error": merging.error,
    "overload": overload.measure,
    "limits": limits.measure,
    "replica": replica.measure,
    "start-check": start.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument(
        "--repeats", type=int, default=3, help="runs behind each median, in the parts that give no interval"
    )
    parser.add_argument("--hybrid-model", help="a Qwen3.5 chat model, in place of the random one")
    parser.add_argument("--attention-model", help="a Qwen3 chat model, in place of the random one")
    parser.add_argument(
        "--workloads", nargs="+", default=(), choices=peers.WORKLOADS, help="measure only these rows against the peers"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(sorted(unknown))}; there are {', '.join(PARTS)}")
    setup = Setup(args.repeats, {"hybrid": args.hybrid_model, "attention": args.attention_model}, args.workloads)
    for name in args.parts or PARTS:
        began = time.monotonic()
        figures = PARTS[name](setup)
        print(figures, flush=True)
        page.write(name, figures)
        log(f"{name} took {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
