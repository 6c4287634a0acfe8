"""Takes every GPU timing that docs/performance.md lacks, in about half an hour on one H100 that nothing else uses.

    python -m benchmarks.gpu_checklist FOLDER [--data=JPEGS] [--reference="COMMAND"] [--config.KEY=VALUE ...]

Each result is saved in FOLDER as it comes, and a rerun skips what is there. It ends with one table.
"""

import argparse
import contextlib
import json
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from jssl.commands.bench_input import write_jpegs
from jssl.planning import text

ROOT = Path(__file__).parent.parent
JSSL = sys.executable, "-m", "jssl.cli"
BLOCK_LEVEL = "--config.train.xla_options.xla_gpu_experimental_enable_fusion_block_level_rewriter=True"
CLOCKS = "nvidia-smi", "--query-gpu=timestamp,name,clocks.sm,power.draw,temperature.gpu", "--format=csv", "--loop=1"
ROWS = "baseline", "reference", "tests", "kernels", "winners", "training", "flag", "fp8"


class Checklist:
    def __init__(self, args, overrides):
        self.args, self.folder = args, args.folder.resolve()
        self.config = [f"--config={args.config}", "--config.train.batch_size=64", *overrides]

    def take(self, name, *command):
        """Runs a command unless its output is there. One that fails leaves only its log, and the list goes on."""
        result, log = self.folder / f"{name}.out", self.folder / f"{name}.log"
        if not result.exists():
            print(f"{time.strftime('%H:%M:%S')} {name}: {shlex.join(map(str, command))}", flush=True)
            with log.open("w") as errors:
                done = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, text=True, check=False)
                errors.write(done.stdout)
            if done.returncode == 0:
                result.write_text(done.stdout)

    def read(self, name):
        path = self.folder / f"{name}.out"
        return json.loads(path.read_text()) if path.exists() else None

    def step(self, name, *options):
        profile = f"--profile={self.folder / name}", "--kernels=60"
        self.take(f"step-{name}", *JSSL, "bench", "step", *self.config, *options, *profile, "--json")

    def winning(self):
        return (self.read("kernels") or {}).get("overrides", [])

    def baseline(self):
        self.step("baseline", "--config.train.kernels=off")

    def reference(self):
        if self.args.reference:
            self.take("reference", *shlex.split(self.args.reference))

    def tests(self):
        self.take("tests", sys.executable, "-m", "pytest", "-q", "-m", "gpu", ROOT / "tests" / "test_gpu.py")

    def kernels(self):
        self.take("kernels", *JSSL, "bench", "kernels", *self.config, "--json")

    def winners(self):
        if self.winning():
            self.step("winners", *self.winning())

    def training(self):
        """From one seed, with and without the winners: the losses should agree, and the speed should last."""
        data = self.args.data or self.folder / "jpegs"
        if not self.args.data:
            data.mkdir(exist_ok=True)
            write_jpegs(data, 256)
        options = [*self.config, f"--config.data.path={data}", f"--config.train.steps={self.args.steps}"]
        runs = {"baseline": ["--config.train.kernels=off"]} | ({"winners": self.winning()} if self.winning() else {})
        for name, kernels in runs.items():
            self.take(f"train-{name}", *JSSL, "train", *options, *kernels, f"--workdir={self.folder}/train-{name}")

    def flag(self):
        self.step("block-level", *self.winning(), BLOCK_LEVEL)

    def fp8(self):
        shallow, fp8 = "--config.student.depth=4", "--config.student.fp8_enabled=True"
        self.step("4-blocks", shallow, *self.winning())
        self.step("4-blocks-fp8", shallow, fp8, "--config.train.kernels=off")
        self.step("4-blocks-fp8-kernels", shallow, fp8, *self.winning(), "--config.train.kernel.feed_forward=on")

    def summary(self):
        """Each step's time in matrix products comes from its profile, which also gives the rate of fp8's."""
        rows = [("Measured", "Step, ms", "images/s", "Products, ms", "Attention, ms", "Loss", "Waiting for data")]
        for log in sorted(self.folder.glob("*.log"), key=lambda path: path.stat().st_mtime):
            name, cells = log.stem, [f"see {log.stem}.out"]
            if not log.with_suffix(".out").exists():
                cells = [f"FAILED: see {log.name}"]
            elif name.startswith("step-"):
                report = self.read(name)
                kinds = [1000 * report["profile"]["seconds_by_kind"][kind] for kind in ("matrix products", "attention")]
                cells = list(map(text.figure, (1000 * report["step_seconds"], report["images_per_second"], *kinds)))
            elif name.startswith("train-"):
                logged = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
                last = [row for row in logged if "total_loss" in row][-10:]
                keys = "images_per_second", "total_loss", "data_wait"
                speed, loss, wait = (statistics.median(row[key] for row in last) for key in keys)
                cells = ["", text.figure(speed), "", "", f"{loss:.4f}", text.figure(wait)]
            rows.append((name, *cells, *[""] * (6 - len(cells))))
        return f"{text.table(rows, '<>>>>>>')}\nWinning overrides: {' '.join(self.winning()) or 'none'}"


@contextlib.contextmanager
def logged_clocks(path):
    """A GPU at its power limit lowers its clock, which can return part of a gain."""
    if not shutil.which(CLOCKS[0]):
        yield
        return
    with path.open("a") as file, subprocess.Popen(CLOCKS, stdout=file) as logger:
        try:
            yield
        finally:
            logger.terminate()


def main(arguments=None):
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--config", default="vitl")
    parser.add_argument("--data", type=Path, help="a folder of JPEG files (default: made-up ones)")
    parser.add_argument("--reference", help="a command that times the reference trainer, whose output is kept")
    parser.add_argument("--steps", type=int, default=200, help="of each training run")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="only these")
    args, overrides = parser.parse_known_args(arguments)
    if unknown := [option for option in overrides if not option.startswith("--config.")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    checklist = Checklist(args, overrides)
    with logged_clocks(args.folder / "clocks.csv"):
        for row in args.rows:
            getattr(checklist, row)()
    summary = checklist.summary()
    (args.folder / "summary.txt").write_text(summary + "\n")
    print(summary)
    return int("FAILED" in summary)


if __name__ == "__main__":
    sys.exit(main())
