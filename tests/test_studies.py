"""Run all five studies at `scale=smoke`, and compare their tables with values computed from each job's files."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from fundus.cli.commands import STUDIES
from fundus.cli.compose import compose
from fundus.studies.study import Study
from tests.helpers import get_table_overrides, read_text_table, record_directory_state, run_cli, run_reproduce

# For each study: the row count of each table, and the figure numbers.
EXPECTED_OUTPUTS = {
    "uwf": ({"1": 5, "2": 5, "3": 15, "_pretraining": 2}, "1 4 5 6 7 8 9 10"),
    "five_category": ({"1": 3, "2": 6, "3": 6, "4": 6, "5": 18, "6": 6}, "2 3"),
    "ovr": (
        {"1": 13, "2": 13, "3": 4, "4": 4, "5": 4, "7": 13, "8": 4, "_adaptation": 4, "_softmax": 3, "_flagged": 11},
        "4 5",
    ),
    "dtl": ({"1": 5, "2": None, "3": 2, "_external": 2}, "2 4 5 6 7"),
    "pm": ({"1": 6, "2": 9, "3": 2, "4": 8, "5": 7, "6": 5, "7": 8}, "1 2 5a 5b 6a 6b 7a 7b"),
}
DISEASES = {"AMD": "amd", "DR": "dr", "ERM": "erm", "Glaucoma": "glaucoma", "RVO": "rvo"}


@pytest.fixture(scope="module")
def external_table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("second")
    overrides = ["datamodule.patients=60", "datamodule.side=96", "datamodule.cameras=[b]", "datamodule.draw_seed=1"]
    overrides.append("datamodule.plant=[amd,dr,erm,glaucoma,rvo,other,ungradable]")
    compose("train", [*overrides, f"datamodule.save_to={directory}"]).datamodule.read()
    return directory / "phantoms.csv"


@pytest.fixture(scope="module")
def run_study(sheet, external_table, tmp_path_factory):
    root = tmp_path_factory.mktemp("studies")

    def get_study_directory(name):
        if not (root / name).exists():
            overrides = [f"external.path={external_table}"] if name in ("ovr", "dtl") else []
            if name == "pm":  # the stable split leaves none of the fine task's 16 patients in val
                overrides.append("datamodule.split_method=stratified")
            run_reproduce(
                f"study={name}",
                *get_table_overrides(sheet),
                "datamodule.test_fraction=0.4",
                *overrides,
                f"out={root / name}",
            )
        return root / name

    return get_study_directory


def read_study_table(study_directory, name, *index):
    return pd.read_csv(study_directory / f"table{name}.csv", index_col=list(index))


def get_job_directory(job):
    return Path("jobs", job if "seed" in job else f"{job},seed=0")


def read_test_predictions(study_directory, job):
    rows = pd.read_csv(study_directory / get_job_directory(job) / "predictions.csv", index_col="image").query(
        "split == 'test'"
    )
    return rows.join(
        read_text_table(study_directory / get_job_directory(job) / "cohort.csv").set_index("image")["label"]
    )


def apply_thresholds(study_directory, job, rows):
    thresholds = pd.read_csv(study_directory / get_job_directory(job) / "tables/tuning.csv", index_col="Class")[
        "Threshold"
    ]
    return pd.DataFrame({name: rows[f"p_{name}"] >= value for name, value in thresholds.items()})


def get_true_and_predicted_classes(rows):
    return [rows.filter(regex=f"^{kind}_").idxmax(axis=1).str[2:] for kind in "yp"]


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_study_writes_every_table_and_figure_with_metadata(name, run_study):
    study_directory, (row_counts, figures) = run_study(name), EXPECTED_OUTPUTS[name]
    assert {file.stem.removeprefix("table") for file in study_directory.glob("table*.csv")} == set(row_counts)
    for number, row_count in row_counts.items():
        result_table = read_text_table(study_directory / f"table{number}.csv")
        assert len(result_table) == (row_count or len(result_table))
        assert not result_table.isin(["failed", "not run", "no such class"]).any(axis=None)
        for text in [
            *(" ".join(row) for row in result_table.to_numpy()),
            *((study_directory / f"table{number}.{suffix}").read_text() for suffix in ("md", "tex")),
        ]:
            assert all(
                fragment in text for fragment in ("smoke", "drawn phantoms", "image size in pixels 32 (the paper uses")
            )
        published = Study.from_directory(STUDIES / name).published.get(f"table{number}", {})
        displayed_values = result_table.filter(regex="published$").to_numpy().ravel().tolist()
        assert sorted(filter(None, displayed_values)) == sorted(
            value for row in published.values() for value in row if value != "-"
        )
    assert {file.stem.removeprefix("figure") for file in study_directory.glob("*/figure*.png")} == set(figures.split())
    claims, page = read_text_table(study_directory / "claims.csv"), (study_directory / "report.html").read_text()
    assert set(claims["Verdict"]) == {"undecided"}
    assert claims["Difference"].astype(float).between(-1, 1).all()
    assert "phantom_0" not in page
    assert page.count("<img") == len(list(study_directory.glob("figures/*.png")))


def test_uwf_tables_match_job_predictions(run_study):
    study_directory = run_study("uwf")
    result_table = read_study_table(study_directory, 3, "Method", "Model")
    methods = {"Raw data": "raw", "Data augmentation": "augmented", "Proposed system": "proposed"}
    models = ["resnet152", "vit_base", "inception_resnet_v2", "regnety_160", "convnext_base"]
    for ((method, _), row), model in zip(result_table.iterrows(), models * 3, strict=True):
        test_rows = read_test_predictions(study_directory, f"backbone={model},experiment=uwf_{methods[method]}")
        y, p = test_rows["y_abnormal"], test_rows["p_abnormal"]
        expected = [metrics.roc_auc_score(y, p), metrics.f1_score(y, p >= 0.5, average="weighted")]
        expected += [metrics.cohen_kappa_score(y, p >= 0.5), metrics.accuracy_score(y, p >= 0.5)]
        assert row[["AUC", "F1", "Kappa", "Accuracy"]].tolist() == pytest.approx(expected)
        assert row["AUC low"] < row["AUC"] < row["AUC high"]
    assert "not ultra-wide-field" in result_table["Departures"].iloc[0]
    assert read_study_table(study_directory, 1)["Parameters"].tolist() == [
        60_192_808,
        86_567_656,
        54_309_538,
        83_590_140,
        88_591_464,
    ]
    assert read_study_table(study_directory, 2)["Learning rate"].tolist() == [1e-3, 1e-4, 1e-3, 1e-3, 1e-3]
    history = pd.read_csv(study_directory / "jobs/backbone=resnet152,experiment=uwf_proposed,seed=0/history.csv")
    assert read_study_table(study_directory, "_pretraining")["Validation AUC at the start"][0] == pytest.approx(
        history["val/auroc"][0]
    )
    by_method = result_table["AUC"].groupby("Method").mean()
    claim_difference = pd.read_csv(study_directory / "claims.csv")["Difference"][1]
    assert claim_difference == pytest.approx(by_method["Proposed system"] - by_method["Data augmentation"])


def test_study_job_matches_fundus_train_and_rerun_changes_nothing(run_study, sheet, tmp_path):
    study_directory, data = run_study("uwf"), [*get_table_overrides(sheet), "datamodule.test_fraction=0.4"]
    run_cli("train", "experiment=uwf_proposed", "backbone=vit_base", "scale=smoke", *data, f"out={tmp_path}")
    job = study_directory / "jobs/backbone=vit_base,experiment=uwf_proposed,seed=0"
    assert read_text_table(tmp_path / "predictions.csv").equals(read_text_table(job / "predictions.csv"))
    before = [record_directory_state(study_directory / name) for name in ("jobs", "figures", "pictures")]
    run_reproduce("study=uwf", *data, f"out={study_directory}")
    assert [record_directory_state(study_directory / name) for name in ("jobs", "figures", "pictures")] == before


def test_five_category_tables_match_job_predictions(run_study, sheet):
    study_directory, classes = run_study("five_category"), ["normal", "rvo", "myopia", "glaucoma", "dr"]
    columns = ["Normal", "RVO", "High myopia", "Glaucoma", "DR"]
    assert read_study_table(study_directory, 1)["Black edges removed"].tolist() == ["no", "yes", "yes"]
    for model in (1, 2, 3):
        y, called = get_true_and_predicted_classes(
            read_test_predictions(study_directory, f"experiment=five_category_{model}")
        )
        confusion = read_study_table(study_directory, model + 1, "Label")
        assert np.array_equal(confusion.loc[columns, columns], metrics.confusion_matrix(y, called, labels=classes))
        assert confusion.loc["Total", "Total"] == len(y)
        model_metrics = read_study_table(study_directory, 5, "Model", "Class").loc[f"Model {model}"]
        expected_balanced_accuracies = [metrics.roc_auc_score(y == name, called == name) for name in classes]
        assert model_metrics["Balanced accuracy"][columns].tolist() == pytest.approx(expected_balanced_accuracies)
        assert model_metrics["Kappa"]["All"] == pytest.approx(metrics.cohen_kappa_score(y, called))

    source = compose("train", [*get_table_overrides(sheet), "datamodule.test_fraction=0.4"]).datamodule
    test_rows = source.assign_splits(source.read()).table.query("split == 'test'")["label"]
    unseen = test_rows[test_rows.str.fullmatch(r"((amd|erm|cataract|other|tessellated)\|?)+")]
    prediction_counts = read_study_table(study_directory, 6, "Disease", "Model")
    assert prediction_counts["Total"].tolist() == [unseen.str.contains("amd").sum()] * 3 + [len(unseen)] * 3
    assert prediction_counts[columns].sum(axis=1).equals(prediction_counts["Total"])


def test_ovr_tables_match_job_predictions(run_study, external_table):
    study_directory, adapted = run_study("ovr"), "experiment=ovr_adapted,seed=0,target=external"
    cohort = read_text_table(study_directory / "jobs/experiment=ovr_initial,seed=0/cohort.csv")
    train = cohort.query("split == 'train'")
    counts = read_study_table(study_directory, 1, "Characteristic")["Training"]
    assert counts[["Images", "Patients", "DR"]].astype(int).tolist() == [
        len(train),
        train["patient"].nunique(),
        train["label"].str.contains("dr").sum(),
    ]

    test_rows, adaptation_images = (
        read_test_predictions(study_directory, adapted),
        read_text_table(study_directory / f"jobs/{adapted}/target.csv"),
    )
    single_label_rows = test_rows[test_rows["label"].isin(["normal", *DISEASES.values()])]
    assert int(read_study_table(study_directory, 2, "Characteristic")["Test"]["Images"]) == len(single_label_rows)
    external = pd.read_csv(next(study_directory.glob(f"scores/{adapted}/external-*.csv")), index_col="image")
    assert sorted(external.index) == sorted(read_text_table(external_table)["image"])
    assert list(read_text_table(study_directory / "external.csv")) == ["image", "patient"]
    for number, rows, source in [(3, single_label_rows, "test"), (8, external, "path")]:
        is_seen = rows.index.isin(
            adaptation_images["image"][adaptation_images["source"] == source].str.split("/").str[-1]
        )
        assert not set(rows["patient"][is_seen]) & set(rows["patient"][~is_seen])
        for label, subset in [
            ("Adapted, transductive", rows[is_seen]),
            ("Adapted, on patients it never saw", rows[~is_seen]),
        ]:
            labeled_scores = {
                column: subset[[f"y_{name}", f"p_{name}"]].dropna().T.to_numpy() for column, name in DISEASES.items()
            }
            aurocs = {column: metrics.roc_auc_score(y, p) for column, (y, p) in labeled_scores.items() if y.any()}
            model_row = read_study_table(study_directory, number, "Model").loc[label]
            assert set(str(model_row.get("Mean without")).split(", ")) >= {
                DISEASES[column] for column in DISEASES.keys() - aurocs
            }
            assert model_row[[*aurocs, "Mean"]].tolist() == pytest.approx(
                [*aurocs.values(), np.mean(list(aurocs.values()))]
            )
        adaptation = read_study_table(study_directory, "_adaptation", "Test set", "Patients")["After"]
        assert adaptation["Internal" if number == 3 else "External", "Never seen"] == pytest.approx(model_row["Mean"])

    initial_predictions = read_test_predictions(study_directory, "experiment=ovr_initial").loc[single_label_rows.index]
    decisions = apply_thresholds(study_directory, "experiment=ovr_initial", initial_predictions)["dr"]
    for number, truth in [(4, 1), (5, 0)]:
        assert read_study_table(study_directory, number)["DR"][0] == pytest.approx(
            (decisions == truth)[initial_predictions["y_dr"] == truth].mean()
        )
    softmax = (
        read_test_predictions(study_directory, "experiment=ovr_softmax").query("label == 'dr'").filter(regex="^p_")
    )
    top_two = (softmax.rank(axis=1, ascending=False)["p_dr"] <= 2).mean()
    assert read_study_table(study_directory, "_softmax", "Model")["DR"]["Softmax, top 2"] == pytest.approx(top_two)

    decisions, flagged = (
        apply_thresholds(study_directory, adapted, external),
        read_study_table(study_directory, "_flagged", "Share")["External"].astype(float),
    )
    for row, pattern in [
        ("Ungradable images", "ungradable"),
        ("Abnormal images", "^(?!normal|.*ungradable)"),
        ("Abnormal or ungradable images", "^(?!normal)"),
        ("Other diseases", "^other$"),
    ]:
        assert flagged[f"{row} flagged"] == pytest.approx(
            decisions.any(axis=1)[external["label"].str.contains(pattern)].mean()
        )
    is_withheld, ungradable = external["status"] != "ok", external["label"].str.contains("ungradable")
    assert flagged["Ungradable images withheld"] == pytest.approx(is_withheld[ungradable].mean())
    assert flagged["Ungradable images flagged or withheld"] == pytest.approx(
        (is_withheld | decisions.any(axis=1))[ungradable].mean()
    )
    assert "without" not in (study_directory / "table_flagged.md").read_text().split("\n\n")[1]
    truth = (external.filter(regex="^y_") == 1).to_numpy()
    has_multiple_diseases = truth.sum(axis=1) > 1
    detected = (truth & decisions.to_numpy())[has_multiple_diseases]
    expected = [
        detected.any(axis=1).mean(),
        detected.sum() / truth[has_multiple_diseases].sum(),
        (detected == truth[has_multiple_diseases]).all(axis=1).mean(),
    ]
    assert flagged.iloc[:3].tolist() == pytest.approx(expected)


def test_moved_external_cohort_keeps_seen_patients_and_excludes_overlapping_image(
    run_study, sheet, external_table, tmp_path
):
    study_directory, moved = run_study("ovr"), shutil.copytree(external_table.parent, tmp_path / "moved")
    before = read_study_table(study_directory, 8, "Model")["Mean"]
    rows = read_text_table(external_table)
    pd.concat([rows, rows[:1].assign(image=str(next(sheet.parent.glob("*.png"))), patient="new")]).to_csv(
        moved / external_table.name, index=False
    )
    run_reproduce(
        "study=ovr",
        "table=8",
        *get_table_overrides(sheet),
        "datamodule.test_fraction=0.4",
        f"external.path={moved / external_table.name}",
        f"out={study_directory}",
    )
    assert read_study_table(study_directory, 8, "Model")["Mean"].equals(before)
    assert "1 also in the first cohort" in read_study_table(study_directory, 8)["Departures"][0]


def test_dtl_tables_match_job_predictions(run_study):
    study_directory = run_study("dtl")
    test_rows = read_test_predictions(study_directory, "experiment=dtl")
    y, called = test_rows["y_abnormal"], test_rows["p_abnormal"] >= 0.5
    row = read_study_table(study_directory, 1, "Approach").loc["Inception-ResNet-v2 fine-tuned"]
    assert row[["Sensitivity", "Specificity"]].tolist() == pytest.approx(
        [called[y == 1].mean(), 1 - called[y == 0].mean()]
    )
    external = pd.read_csv(next(study_directory.glob("scores/experiment=dtl,seed=0/external-*.csv"))).dropna(
        subset="y_abnormal"
    )
    for name, rows in [("Internal", test_rows), ("External", external)]:
        y, called = rows["y_abnormal"], rows["p_abnormal"] >= 0.5
        tn, fp, fn, tp = metrics.confusion_matrix(y, called).ravel()
        rates = read_study_table(study_directory, 3, "Test set").loc[name]
        assert rates[["True positives", "False positives", "False negatives", "True negatives"]].tolist() == [
            tp,
            fp,
            fn,
            tn,
        ]
        assert rates["False-negative rate"] == pytest.approx(fn / (fn + tp))
        errors = read_study_table(study_directory, 2, "Test set", "Error", "Findings")["Images"][name]
        assert errors["False negative"].to_dict() == dict(rows["label"][(y == 1) & ~called].value_counts()) | {
            "Total": fn
        }
        assert errors["False positive", "Total"] == fp
        auroc = metrics.roc_auc_score(y, rows["p_abnormal"])
        assert read_study_table(study_directory, "_external", "Test set")["AUC"][name] == pytest.approx(auroc)


def test_pm_tables_match_job_predictions(run_study):
    study_directory = run_study("pm")
    for number, job in [
        (3, "backbone.noise=0,experiment=pm_coarse"),
        (4, "backbone.noise=0,backbone=resnet18,experiment=pm_coarse"),
        (5, "backbone=resnet18,experiment=pm_fine"),
    ]:
        assert read_study_table(study_directory, number)["Accuracy"][0] == pytest.approx(
            metrics.accuracy_score(*get_true_and_predicted_classes(read_test_predictions(study_directory, job)))
        )
    assert (
        read_study_table(study_directory, 4)["AUC"].iloc[-1]
        == read_study_table(study_directory, 3)["AUC"][1]
        != read_study_table(study_directory, 3)["AUC"][0]
    )
    for number, job in [(6, "experiment=pm_coarse"), (7, "experiment=pm_fine")]:
        y, called = get_true_and_predicted_classes(read_test_predictions(study_directory, job))
        assert read_study_table(study_directory, number, "Class")["Recall"].dropna().to_dict() == pytest.approx(
            dict((y == called).groupby(y).mean())
        )
    y, counts = (
        get_true_and_predicted_classes(read_test_predictions(study_directory, "experiment=pm_coarse"))[0],
        read_study_table(study_directory, 1, "Class")["Test"],
    )
    assert counts[counts > 0].to_dict() == dict(y.value_counts()) | {"Total": len(y)}
    assert read_study_table(study_directory, 2, "Setting")["Value"]["Noise"] == "0.3"
    assert "no cohort of its own" in read_study_table(study_directory, 5)["Departures"][0]
