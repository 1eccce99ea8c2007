import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from experiments import quality_benchmark


def test_quality_benchmark_scores_test_split_only_with_score_flag_and_pairs_recipes(sheet, tmp_path):
    arguments = [str(sheet), "scale=smoke", "trainer=cpu", "--out", str(tmp_path), "--models", "binary"]
    arguments += ["--sides", "fast", "best", "--rounds", "1"]
    quality_benchmark.main(arguments)
    table = pd.read_csv(tmp_path / "tables/binary.csv")
    assert "test" not in table and table["Share of the first's"][1] == pytest.approx(
        table["Minutes"].pct_change()[1] + 1
    )
    arguments[-1] = "0"
    quality_benchmark.main([*arguments, "--score"])
    tables = [pd.read_csv(tmp_path / f"{recipe}-binary-0/test/predictions.csv") for recipe in ("fast", "best")]
    fast_auroc, best_auroc = (
        roc_auc_score(predictions["y_abnormal"], predictions["p_abnormal"]) for predictions in tables
    )
    assert pd.read_csv(tmp_path / "tables/binary.csv")["test minus fast"][1] == pytest.approx(best_auroc - fast_auroc)
    files = {
        "val": tmp_path / "best-binary-0/train/predictions.csv",
        "test": tmp_path / "best-binary-0/test/predictions.csv",
    }
    quality_benchmark.main(
        [*arguments, "--score", *(str(argument) for pair in files.items() for argument in ("--given", *pair))]
    )
    assert pd.read_csv(tmp_path / "tables/binary.csv")["test minus given"][1:].tolist() == pytest.approx(
        [fast_auroc - best_auroc, 0]
    )


def test_learning_curve_averages_benchmark_classes_at_each_epoch_end():
    epoch_times = pd.DataFrame({"member": "main", "stage": "finetune", "epoch": [1, 2, 3], "minutes": 2.0})
    scores = {"val/auroc/dr": [0.6, 0.8, 0.7], "val/auroc/amd": [0.8, 0.9, 0.9], "val/auroc/other": 1.0}
    curve = quality_benchmark.compute_learning_curve(
        quality_benchmark.ScoredRun(epoch_times.drop(columns="minutes").assign(**scores), {}), epoch_times, "multilabel"
    )
    assert curve.to_dict() == pytest.approx({2: 0.7, 4: 0.85, 6: 0.8})
    assert quality_benchmark.summarize_times(6, [curve, curve - 0.2], 10, 0.75)["Past its val at"] == "0.40, never"
