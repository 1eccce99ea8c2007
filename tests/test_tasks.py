import numpy as np
import pytest
from scipy.special import expit, softmax

from fundus.cohort.task import TASK_CLASSES, MulticlassTask, MultilabelTask, Task
from fundus.core.errors import UserError
from fundus.stats.predictions_file import PredictionsFile

CLASSES = ("normal", "dr", "amd")
LOGITS = np.array([[0.5, 1.0, -1.0]])


@pytest.mark.parametrize("kind", TASK_CLASSES)
def test_stored_fields_select_the_task_class_and_round_trip(kind):
    fields = {"kind": kind, "classes": list(CLASSES), "ordered": False, "parents": {}, "rest": None, "roles": {}}
    task = Task.parse(fields)
    assert type(task) is TASK_CLASSES[kind]
    assert task.model_dump(mode="json") == fields


def test_an_unknown_kind_is_rejected_with_the_valid_ones():
    with pytest.raises(UserError, match=r"kind: .*'multiclass' or 'multilabel'"):
        Task.parse({"kind": "ranking"})


def test_multilabel_classes_are_decided_independently():
    task = MultilabelTask(classes=CLASSES)
    probabilities = task.compute_probabilities(LOGITS)
    assert probabilities == pytest.approx(expit(LOGITS))
    assert task.predict_classes(probabilities, {"dr": 0.9, "amd": 0.2}).tolist() == [[True, False, True]]
    assert task.compute_disease_score(probabilities[0]) == pytest.approx(expit(1))


def test_multiclass_decision_is_the_most_probable_class():
    task = MulticlassTask(classes=CLASSES)
    probabilities = task.compute_probabilities(LOGITS)
    assert probabilities == pytest.approx(softmax(LOGITS, axis=1))
    assert task.predict_classes(probabilities, {"amd": 0}).tolist() == [[False, True, False]]
    assert task.compute_disease_score(probabilities[0]) == pytest.approx(1 - probabilities[0, 0])


def test_a_relit_decision_must_name_classes(tmp_path):
    path, header = tmp_path / "predictions.csv", "image,patient,split,p_dr,y_dr,p_amd,relit_decision\n"
    path.write_text(header + "a,1,test,0.1,1,0.1,dr|amd\nb,2,test,0.1,0,0.1,\n")
    assert PredictionsFile(path).read_relit_decisions().tolist() == [[True, True], [False, False]]
    path.write_text(header + "a,1,test,0.1,1,0.1,rvo\n")
    with pytest.raises(UserError, match="row 2: relit_decision is 'rvo'"):
        PredictionsFile(path).read_relit_decisions()
