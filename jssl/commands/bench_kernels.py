"""Time each of jssl's own GPU kernels against its plain twin, and print the overrides that win.

It runs on one device, on random data, at the sizes of the config's train step:
  jssl bench kernels --config=vitl --config.train.batch_size=64
"""

import argparse
import json

from jssl.commands import bench_step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="FILE", help="a config file, or a shipped config's name")
    bench_step.add_timing_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import jax

    from jssl.planning import race

    bench_step.check_timing_arguments(args)
    with bench_step.program_for(args, {"train.kernels": "off", "train.kernel": {}}) as program:
        report = race.race(program, args.steps, args.warm_up)
    if jax.process_index() == 0:
        print(json.dumps(report, indent=2) if args.json else race.describe(report))
