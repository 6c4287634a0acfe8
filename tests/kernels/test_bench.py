"""`jssl bench kernels` and the GPU checklist, on a CPU."""

import dataclasses
import json
import subprocess

import pytest

from benchmarks import gpu_checklist
from jssl.kernels import choice, norm
from jssl.planning import race
from tests.planning.counted import report
from tests.support import TINY


def test_the_fastest_sound_tiling_wins_if_it_clearly_beats_the_twin():
    twin = [[1.0, 3.0], [1.0, 5.0]]
    assert race.winner(twin, [[[1.0, 3.0], [1.0, 4.0]], None, [[2.0, 3.0], [1.0, 2.0]]]) == 2
    assert race.winner(twin, [[[1.0, 3.0], [1.0, 4.9]]]) is None and race.winner(twin, [None]) is None


@pytest.mark.slow
def test_bench_kernels_times_the_configs_sizes_and_prints_overrides_that_work(capsys, monkeypatch):
    monkeypatch.setitem(choice.OWN, "norm", dataclasses.replace(norm.KERNEL, tilings=norm.KERNEL.tilings[:1]))
    monkeypatch.setattr(race, "LEAST_GAIN", -1e6)  # The interpreter never wins.
    command = "bench", "kernels", f"--config={TINY}", "--steps=2", "--warm-up=0"
    found = report(capsys, *command, "--config.train.kernel.norm=on")
    result = found["kernels"]["norm"]
    assert sorted((case["batch"], case["width"]) for case in result["cases"]) == [(4, 16), (4, 16)]
    assert all(ms > 0 for times in result["twin_ms"] + result["tilings"][0]["ms"] for ms in times)
    assert found["overrides"] == ["--config.train.kernel.norm=on", "--config.train.kernel_tiling.norm=0"]
    assert "attention was skipped: it suits none" in race.describe(found) and "interpreted" in race.describe(found)


def test_the_checklist_passes_the_winners_on_survives_a_failure_and_resumes(tmp_path, monkeypatch, capsys):
    commands, winner = [], "--config.train.kernel.norm=on"
    step = {"step_seconds": 0.15, "images_per_second": 427}
    step["profile"] = {"seconds_by_kind": {"matrix products": 0.1, "attention": 0.01}}

    def run(command, **_):
        commands.append(command)
        output = {"overrides": [winner]} if "kernels" in command else step
        return subprocess.CompletedProcess(command, gpu_checklist.BLOCK_LEVEL in command, json.dumps(output))

    monkeypatch.setattr(subprocess, "run", run)
    arguments = [str(tmp_path), "--config.train.seed=3", "--rows", "baseline", "kernels", "flag", "winners"]
    assert gpu_checklist.main(arguments) == 1
    assert [winner in command for command in commands] == [False, False, True, True]
    assert all("--config.train.seed=3" in command for command in commands)
    summary = (tmp_path / "summary.txt").read_text()
    assert "FAILED: see step-block-level.log" in summary and "427" in summary and summary in capsys.readouterr().out
    gpu_checklist.main(arguments)
    assert len(commands) == 5 and gpu_checklist.BLOCK_LEVEL in commands[-1]
