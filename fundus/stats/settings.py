"""The settings of thresholds and statistics. They need no SciPy, so that a bundle loads without it."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fundus.cohort.labels.label import normalize_text
from fundus.core.spec import Spec

Proportion = Annotated[float, Field(gt=0, lt=1)]
ColumnNames = Annotated[
    tuple[Annotated[str, AfterValidator(normalize_text)], ...],
    BeforeValidator(lambda names: names.split(",") if isinstance(names, str) else names),
]

_DEFAULT_SENSITIVITIES = {"referral": 0.8, "sensitivity": 0.9}


class ThresholdRule(Spec):
    rule: Literal["referral", "youden", "sensitivity", "specificity_band", "half"] = "referral"
    sensitivity: float | None = Field(default=None, gt=0, le=1)  # None selects the rule's default
    detector_sensitivity: float = Field(default=0.7, ge=0, le=1)  # under referral, the minimum of an accurate detector
    band: tuple[float, float] = (0.8, 0.9)
    bands: dict[str, tuple[float, float]] = {}  # per-class overrides of `band`
    together: bool | Literal["auto"] = "auto"  # apply the rule to the referral decision; auto: referral, youden
    least_together: float = Field(default=0.7, ge=0, le=1)  # the minimum referral specificity under youden
    scarce_specificity: Proportion = 0.95

    @model_validator(mode="after")
    def _validate_bands(self) -> Self:
        if not all(0 <= low <= high <= 1 for low, high in [self.band, *self.bands.values()]):
            raise ValueError(
                "band and each entry of bands must be [low, high] specificities with 0 <= low <= high <= 1"
            )
        return self

    @property
    def target_sensitivity(self) -> float | None:
        """The validation sensitivity that the rule requires, if any."""
        default = _DEFAULT_SENSITIVITIES.get(self.rule)
        return None if default is None else self.sensitivity or default

    def resolve_class_band(self, name: str) -> Self:
        return self.model_copy(update={"band": self.bands.get(name, self.band)})


class AnalysisConfig(Spec):
    resamples: int = Field(default=2000, ge=100, le=100_000)
    specificity: Proportion = 0.9  # at which sensitivity is also reported
    prevalence: Proportion | None = None  # at which PPV and NPV are also reported
    readers: ColumnNames = ()
    subgroups: ColumnNames | None = None  # None selects the default columns that the cohort has


ValidationFault = Literal["no_positives", "collapsed"]
_FAULT_DESCRIPTIONS: dict[ValidationFault, str] = {
    "no_positives": "the validation set has no image with a disease",
    "collapsed": (
        "the model is no better than chance on the validation set, and its probabilities are nearly constant; "
        "check the labels, the learning rate and the number of epochs"
    ),
}


class Threshold(Spec):
    value: float  # a calibrated probability, at or above which the decision is positive
    method: str
    tuned: bool = True
    scarce: bool = False  # too few validation patients for a reliable value
    fault: ValidationFault | None = None  # why the bundle passes no image


def describe_fault(thresholds: Mapping[str, Threshold]) -> str | None:
    """Return why a bundle with these thresholds passes no image, or None if there is no fault."""
    return next((_FAULT_DESCRIPTIONS[threshold.fault] for threshold in thresholds.values() if threshold.fault), None)
