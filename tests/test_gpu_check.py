import json

import pytest

from experiments import gpu_benchmark, gpu_check


def test_gpu_check_uses_mixed_precision_and_fails_beyond_tolerance(monkeypatch, capsys):
    gpu_check.main(["--rehearse"])
    assert "bf16-mixed" in capsys.readouterr().out
    monkeypatch.setattr(gpu_check, "MIXED_TOLERANCE", 0)
    with pytest.raises(SystemExit, match="failed"):
        gpu_check.main(["--rehearse"])


def test_gpu_benchmark_rehearses_on_a_cpu_and_prints_ratios(tmp_path, capsys):
    gpu_benchmark.main(["vit_base", "--rehearse", f"--results={tmp_path / 'results.json'}"])
    (results,) = json.loads((tmp_path / "results.json").read_text()).values()
    assert min(results["vit_base"][implementation] for implementation in ("fundus", "baseline", "bare")) > 0
    gpu_benchmark.print_results({"vit_base": {"fundus": 100, "baseline": 20, "bare": 125}})
    assert "| vit_base | 100 | 20 | 5.00 | 125 | 80% |" in capsys.readouterr().out
