import pickle
import shutil
import subprocess
import sys
from pathlib import Path

from fundus.cli.compose import compose
from fundus.cohort.notes import Note, NoteKind, migrate_note_kinds
from fundus.core.console import log_message, open_log, print_message
from fundus.imaging.cache import PixelCache
from fundus.workflows.train.audit_cohort import audit_cohort
from fundus.workflows.train.read_cohort import CohortReader, read_cohort
from tests.helpers import get_table_overrides
from tests.planning import audit_plan


def test_importing_train_does_not_import_torch():
    code = "import sys; from fundus.workflows.train import train; assert callable(train) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_folds_share_one_read_of_the_table(sheet):
    reader = CohortReader()
    first, second, other = (
        read_cohort(compose("train", [*get_table_overrides(sheet), override]), reader).cohort
        for override in ("datamodule.fold=0", "datamodule.fold=1", "datamodule.label_map={absent: normal}")
    )
    assert first is second
    assert other is not first


def test_audit_is_reused_until_an_image_changes(sheet, tmp_path):
    copied_table = shutil.copytree(sheet.parent, tmp_path / "cohort") / sheet.name
    config = compose("train", [*get_table_overrides(copied_table), f"out={tmp_path / 'run'}"])
    plan = pickle.loads(pickle.dumps(audit_plan(config)))
    assert not {"_digest", "_failure"} & set(plan.cohort.table)
    assert audit_cohort(config, plan, PixelCache()) is plan
    first, last = plan.source.cohort.table.iloc[[0, -1]].to_dict("records")
    Path(last["_path"]).write_bytes(Path(first["_path"]).read_bytes())
    links = audit_cohort(config, plan, PixelCache()).audit.links
    assert {first["image"], last["image"]} in list(map(set, links[["image_a", "image_b"]].to_numpy()))


def test_note_kinds_survive_pickling_and_are_derived_for_stored_runs():
    assert pickle.loads(pickle.dumps(Note("text", NoteKind.WARNING))).kind is NoteKind.WARNING
    notes = ["Overlap not checked: no run.", "Patients are unknown.", "Another note."]
    kinds = migrate_note_kinds(notes, "The split was given with the data.")
    assert list(kinds.values()) == [NoteKind.OVERLAP_UNCHECKED, NoteKind.INFERRED_PATIENTS, NoteKind.GIVEN_SPLIT]


def test_log_contains_messages_omitted_from_terminal(tmp_path, capsys):
    with open_log(tmp_path):
        print_message("headline")
        log_message("detail [bold]")
    assert capsys.readouterr().out == "headline\n"
    assert (tmp_path / "fundus.log").read_text() == "headline\ndetail [bold]\n"
