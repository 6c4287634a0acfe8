"""Trains a model. Running the same command again resumes.

Any key of the config can be changed with --config.KEY=VALUE, as in
  jssl train --config=vitl --config.data.path=photos --config.train.batch_size=256
"""

import argparse
from pathlib import Path

from jssl.errors import require
from jssl.run import sequence, stages
from jssl.trainer import workdir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE",
        help="a Python config, a shipped config's name, or a YAML file of the reference",
    )
    parser.add_argument("--workdir", metavar="DIR", help="where the run is kept (default: runs/<config name>)")


def run(args: argparse.Namespace) -> None:
    require("://" not in (args.workdir or ""), f"--workdir is {args.workdir}, but must be a local or mounted folder.")
    folder = Path(args.workdir or Path("runs", Path(args.config).stem))
    # A job that was told to start afresh has done so already, and must not do it again after each pre-emption.
    requeued = {"checkpointing.resume": "true"} if workdir.is_requeued(folder) else {}
    sequence.run(stages.load(args.config, args.overrides | requeued), folder)
