"""Measures the speed of the train step, its kernels, the input pipeline or embedding on this machine."""

import argparse

from jssl.commands import bench_all, bench_embed, bench_input, bench_kernels, bench_step

_PARTS = {"step": bench_step, "kernels": bench_kernels, "input": bench_input, "embed": bench_embed, "all": bench_all}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = parser.add_subparsers(dest="part", required=True, metavar="PART")
    for name, module in _PARTS.items():
        text = module.__doc__ or ""
        part = parts.add_parser(name, help=text.partition("\n")[0], description=text, allow_abbrev=False)
        part.formatter_class = argparse.RawDescriptionHelpFormatter
        module.add_arguments(part)


def run(args: argparse.Namespace) -> None:
    _PARTS[args.part].run(args)
