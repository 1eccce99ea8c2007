"""The built-in label vocabulary, and the role of a finding: disease, healthy or neither."""

import re
from typing import Final, Literal

from fundus.cohort.labels.label import NORMAL, UNGRADABLE

Role = Literal["disease", "healthy", "neither"]
DISEASE: Final = "disease"
HEALTHY: Final = "healthy"
NEITHER: Final = "neither"

ABNORMAL = "abnormal"
COMMON_DISEASES = ("amd", "cataract", "dr", "erm", "glaucoma", "myopia", "rvo", "large_cup", "tessellated")
_ATROPHY_STAGES = tuple(kind + stage for kind in ("diffuse", "patchy") for stage in ("", "_1", "_2", "_3", "_4"))
VOCABULARY = frozenset([NORMAL, UNGRADABLE, ABNORMAL, "other", *COMMON_DISEASES, *_ATROPHY_STAGES])
# Has the role `disease`, but is not in VOCABULARY: as a label, it would be a negative for the class `dr`.
REFERABLE = "referable"

_FORMAT_1_HEALTHY_CLASS = re.compile(
    r"normal|normal fundus|healthy|wnl|no (dr|amd|glaucoma|disease|finding)|(non|not) ?referable"
    r"|((grade|stage|level|class|dr|r) ?)?0"
)


def has_builtin_role(name: str) -> bool:
    return name in VOCABULARY or name == REFERABLE


def get_default_role(class_name: str) -> Role:
    """The role of a built-in class, or of a class in a bundle that was stored without roles."""
    return HEALTHY if _FORMAT_1_HEALTHY_CLASS.fullmatch(re.sub("[_-]", " ", class_name)) else DISEASE
