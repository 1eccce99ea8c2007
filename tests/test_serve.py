import io
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from sklearn.metrics import cohen_kappa_score

from fundus.app.api import create_app
from fundus.app.serve import open_server_state
from fundus.cli.compose import compose
from fundus.core.errors import UserError
from tests.helpers import read_text_table, run_cli
from tests.serving import GRADERS, copy_images, create_client, run_server, submit_grading


@pytest.fixture
def open_clients(sheet, tmp_path):
    copy_images(sheet, tmp_path / "images", 24)

    @contextmanager
    def start_app(*overrides):
        with open_server_state(
            compose("serve", [f"images={tmp_path / 'images'}", f"out={tmp_path / 'out'}", *overrides])
        ) as state:
            app = create_app(state)
            yield [TestClient(app, headers={"Authorization": f"Bearer {token}"}) for token in state.tokens.values()]

    return start_app


def download_table(reviewer, name):
    return read_text_table(io.StringIO(reviewer.get(f"/{name}.csv").text))


def get_queue_ids(grader):
    return [case["id"] for case in grader.get("/queue").json()["cases"]]


def test_routes_require_a_token_and_the_matching_role(open_clients, run):
    with open_clients(GRADERS, f"bundle={run / 'bundle'}") as (reviewer, grader, *_):
        reviewer_paths = [
            "/worklist",
            "/reviews/1",
            "/agreement",
            "/labels.csv",
            "/photographs/1/heatmap?name=abnormal",
        ]
        for path in ["/", "/static/page.js", "/openapi.json", "/photographs/1/picture", *reviewer_paths]:
            assert reviewer.get(path).status_code == 200
            assert {
                reviewer.get(path, headers={"Authorization": header}).status_code for header in ("", "Bearer x")
            } == {401}
        assert {grader.get(path).status_code for path in reviewer_paths} == {403}
        assert grader.post("/predict", files={"file": b"x"}).status_code == reviewer.get("/queue").status_code == 403
        assert list(reviewer.get("/openapi.json").json()["paths"]) == ["/predict"]
        tokens = [client.headers["Authorization"] for client in (reviewer, grader)]
    with open_clients() as (reviewer, grader, *_):
        assert [client.headers["Authorization"] for client in (reviewer, grader)] == tokens
    with open_clients("graders=[second]") as (reviewer, _):
        assert reviewer.get("/", headers={"Authorization": tokens[1]}).status_code == 401


def test_a_disagreement_goes_to_discussion_and_then_to_a_third_grader(open_clients):
    with open_clients(GRADERS) as (reviewer, first, second, third):
        for image_id, labels in enumerate([("dr", "dr"), ("dr", "amd"), ("normal", "ungradable"), ("dr", "erm")], 1):
            assert [
                submit_grading(*arguments)["others"]
                for arguments in zip((first, second), (image_id, image_id), labels, strict=True)
            ] == [[], []]
        assert download_table(reviewer, "labels")["label"].tolist() == ["dr"]
        assert first.get("/gradings/1").json()["others"] == third.get("/gradings/2").json()["others"] == []
        assert get_queue_ids(first) == [2, 3, 4]
        assert min(get_queue_ids(third)) > 4
        assert [other["label"] for other in submit_grading(first, 2, "amd")["others"]] == ["dr", "amd"]
        submit_grading(first, 3, "normal", comment="clear enough")
        submit_grading(second, 3, "ungradable")
        assert 3 in get_queue_ids(third)
        assert "clear enough" in str(submit_grading(third, 3, "dr|erm")["others"])
        labels = download_table(reviewer, "labels")
        assert labels["label"].tolist() == ["dr", "amd", "dr|erm"]
        assert labels["settled_by"].tolist() == ["agreed", "agreed", "adjudicated"]
        assert download_table(reviewer, "changes")["person"].tolist()[-4:] == ["first", "first", "second", "third"]


def test_second_adjudication_is_rejected_with_410(open_clients):
    with open_clients("graders=[a,b,c,d]") as (reviewer, a, b, c, d):
        (
            submit_grading(a, 1, "dr"),
            submit_grading(b, 1, "amd"),
            submit_grading(d, 1, "erm"),
            submit_grading(a, 1, "dr"),
            submit_grading(b, 1, "amd"),
        )
        case = d.get("/gradings/1").json()
        submit_grading(c, 1, "dr")
        late_body = {
            "answer": {"diagnoses": ["rvo"], "quality": "good", "informed": True},
            "replaces": case["own"]["id"],
        }
        assert case["decides"]
        assert d.put("/gradings/1", json=late_body).status_code == 410
        assert download_table(reviewer, "labels")["label"].tolist() == ["dr"]


@pytest.mark.parametrize("pattern", [r"patient_pattern=(\d+)", "path_pattern=phantom_{patient}_{label}"])
def test_patient_pattern_uses_relative_names_and_persists_across_restarts(open_clients, pattern):
    with open_clients(GRADERS, pattern) as (_, first, second, _):
        for image_id in (1, 2, 3):
            submit_grading(first, image_id, "dr"), submit_grading(second, image_id, "dr")
    with open_clients() as (reviewer, *_):
        assert download_table(reviewer, "labels")["patient"].tolist() == ["00000", "00000", "00001"]


def test_missing_file_is_skipped_and_cannot_be_graded(open_clients, tmp_path):
    with open_clients(GRADERS) as (reviewer, first, *_):
        min((tmp_path / "images").iterdir()).unlink()
        assert get_queue_ids(first) == [2, 3, 4]
        body = {"answer": {"diagnoses": [], "quality": "ungradable"}, "replaces": None}
        assert "missing file" in first.put("/gradings/1", json=body).text
        assert reviewer.get("/agreement").json()["states"] == {"unreadable": 1, "open": 23}


def test_majority_rule_hides_other_answers(open_clients):
    votes = [("dr|amd", "dr", "amd|erm"), ("dr", "normal", "normal"), ("dr", "amd", "normal")]
    with open_clients(GRADERS, "rule=majority") as (reviewer, *graders):
        for image_id, labels in enumerate(votes, 1):
            assert not any(
                submit_grading(grader, image_id, label)["others"] for grader, label in zip(graders, labels, strict=True)
            )
        assert download_table(reviewer, "labels")["label"].tolist() == ["amd|dr", "normal"]
        assert reviewer.get("/agreement").json()["states"] == {"majority": 2, "no majority": 1, "open": 21}


def test_kappa_matches_sklearn_on_first_answers(open_clients):
    rng = np.random.default_rng(0)
    first_labels = rng.choice(["normal", "dr"], 24)
    second_labels = np.where(rng.random(24) < 0.3, rng.choice(["normal", "dr", "ungradable"], 24), first_labels)
    with open_clients(GRADERS) as (reviewer, first, second, _):
        for image_id, (first_label, second_label) in enumerate(
            zip(first_labels.tolist(), second_labels.tolist(), strict=True), 1
        ):
            (
                submit_grading(first, image_id, first_label),
                submit_grading(second, image_id, second_label),
                submit_grading(second, image_id, first_label),
            )
        (pair,) = reviewer.get("/agreement").json()["pairs"]
    kappa, gradable = next(cell for cell in pair["kappas"] if cell["name"] == "dr"), second_labels != "ungradable"
    assert (
        kappa["low"]
        < kappa["value"]
        == pytest.approx(cohen_kappa_score(first_labels[gradable], second_labels[gradable]))
    )
    assert kappa["value"] < kappa["high"] < 1


def test_concurrent_graders_get_different_images(open_clients):
    with open_clients("graders=[a,b,c,d]") as (_, *graders):
        assert [get_queue_ids(grader) for grader in graders * 2] == [[1, 2, 3], [1, 2, 3], [4, 5, 6], [4, 5, 6]] * 2


def test_stale_save_is_rejected_with_409(open_clients, run):
    with open_clients(GRADERS, f"bundle={run / 'bundle'}") as (reviewer, first, *_):
        for client, path in [(first, "/gradings/1"), (reviewer, "/reviews/1")]:
            bodies = [{"answer": {"diagnoses": [name], "quality": "good"}, "replaces": None} for name in ("dr", "amd")]
            assert [client.put(path, json=body).status_code for body in bodies] == [200, 409]
        assert download_table(reviewer, "changes")["label"].tolist() == ["dr", "dr"]


def test_uploads_are_validated_and_paths_stay_inside_the_root(open_clients, sheet, tmp_path):
    outside = Path(shutil.copy(next(sheet.parent.glob("*.png")), tmp_path / "outside.png"))
    (tmp_path / "images/!link.png").symlink_to(outside)
    with open_clients() as (reviewer,):
        assert "outside the served directory" in reviewer.get("/photographs/1/picture").text
        assert reviewer.get("/static/..%2Fapi.py").status_code == 404
        for content, expected_message in [(b"text", "not a JPEG"), (outside.read_bytes()[:400], "damaged")]:
            assert (
                expected_message in reviewer.post("/photographs", files={"file": ("a.png", content)}).json()["detail"]
            )
        assert "100 MB" in reviewer.post("/photographs", headers={"Content-Length": str(10**9)}).json()["detail"]
        upload = {"file": ("../../7_left.png", outside.read_bytes())}
        assert [reviewer.post("/photographs", files=upload).json()["id"] for _ in range(2)] == [26, 26]
    assert [path.relative_to(tmp_path).parts[:2] for path in tmp_path.rglob("7_left.png")] == [("out", "uploads")]


def test_answers_are_kept_for_a_touched_file_but_not_a_replaced_file(open_clients, tmp_path):
    files = sorted((tmp_path / "images").iterdir())
    with open_clients(GRADERS) as (_, first, second, _):
        for image_id in (1, 2):
            submit_grading(first, image_id, "dr"), submit_grading(second, image_id, "dr")
    os.utime(files[0], (0, 0))
    shutil.copy(files[5], files[1])
    with open_clients() as (reviewer, *_):
        assert download_table(reviewer, "labels")["image"].tolist() == [str(files[0])]
        assert download_table(reviewer, "changes")["present"].tolist() == ["True", "True", "False", "False"]
    for change in ("diagnoses=[dr]", "rule=majority", "signs=[drusen]"):
        with pytest.raises(UserError, match="has gradings for the"), open_clients(change):
            pass


def test_format_1_database_loads_and_newer_format_is_rejected(tmp_path):
    stored = Path(__file__).with_name("formats")
    with sqlite3.connect(tmp_path / "gradings.sqlite") as database:
        database.executescript((stored / "gradings-1.sql").read_text())
    config = compose("serve", [f"images={stored / '1/phantom.png'}", f"out={tmp_path}"])
    with open_server_state(config) as state:
        reviewer = TestClient(create_app(state), headers={"Authorization": "Bearer reviewer-token"})
        assert download_table(reviewer, "labels")[["label", "eye"]].to_numpy().tolist() == [["dr", "right"]]
        assert download_table(reviewer, "marks")[["place", "sign"]].to_numpy().tolist() == [
            ["inner nasal", "haemorrhage"]
        ]
    database.execute("PRAGMA user_version = 2")
    with pytest.raises(UserError, match="format 2"), open_server_state(config):
        pass


def test_concurrent_answers_survive_sigkill(run, sheet, tmp_path):
    files, names = copy_images(sheet, tmp_path / "images", 12), [f"g{number}" for number in range(8)]
    overrides = [f"images={tmp_path / 'images'}", f"out={tmp_path / 'out'}"]
    run_cli("predict", f"bundle={run / 'bundle'}", overrides[0], f"out={tmp_path / 'predict'}")
    with run_server(9, *overrides, f"bundle={run / 'bundle'}", f"graders={','.join(names)}") as addresses:
        clients = {name: create_client(address) for name, address in addresses.items()}
        with ThreadPoolExecutor(8) as graders, ThreadPoolExecutor(2) as pool:
            futures = [
                graders.submit(submit_grading, clients[name], image_id, "dr")
                for image_id in range(1, 13)
                for name in names
            ]
            uploads = ({"file": Path(file).read_bytes()} for file in files)
            results = list(pool.map(lambda upload: clients["reviewer"].post("/predict", files=upload).json(), uploads))
        assert not any(future.exception() for future in futures)
    expected = pd.read_csv(tmp_path / "predict/predictions.csv")
    assert [result["probabilities"]["abnormal"] for result in results] == pytest.approx(
        expected["p_abnormal"], abs=1e-6
    )
    assert [result["decision"] for result in results] == expected["decision"].tolist()
    with open_server_state(compose("serve", overrides)) as state:
        saved = [
            (entry.photograph, entry.person) for history in state.grading.answers.records.values() for entry in history
        ]
    assert sorted(saved) == [(image_id, name) for image_id in range(1, 13) for name in names]
