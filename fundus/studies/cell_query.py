"""The query of a study's cell: `key=value` overrides that define a run, and `key:value` selectors on its results."""

import re
from typing import Literal, NamedTuple, Self

from pydantic import Field

from fundus.core.spec import Spec

SPACE_PLACEHOLDER = "\N{OPEN BOX}"  # replaces a space inside a token

Filter = Literal[
    "seen", "unseen", "single", "several", "outside", "ungradable", "normal", "abnormal", "not_normal", "right", "wrong"
]  # fmt: skip


class RunKey(NamedTuple):
    """The identity of a `fundus train` run, which is repeated for each seed."""

    overrides: tuple[str, ...]
    trains_on_external: bool  # it trains on the second cohort, if there is one
    adapts_to_external: bool  # it also adapts to the second cohort, if there is one


class CellQuery(Spec):
    overrides: tuple[str, ...]
    data: Literal["first", "second"] = "first"
    target: Literal["own", "second"] = "own"
    on: Literal["test", "val", "train", "development", "all", "external"] = "test"
    only: tuple[Filter, ...] = ()
    has: str | None = None  # a finding
    of_class: str | None = Field(None, alias="is")  # selects the images that are positive for this class
    classes: tuple[str, ...] = ()  # several are averaged; none means all together
    metric: str = ""
    interval: Literal["patients", "rounds"] = "patients"
    outputs: int = 1000  # the head's output count when parameters are counted

    @classmethod
    def from_tokens(cls, *parts: str) -> Self:
        """Parse whitespace-separated tokens.

        The last token for a key wins, except that `only:` accumulates. `~key` removes an override.
        """
        tokens = " ".join(parts).split()
        selectors = [(match[1], match[2]) for token in tokens if (match := re.fullmatch(r"(\w+):(.+)", token))]
        overrides = {
            token.partition("=")[0].lstrip("+~"): token for token in tokens if not re.fullmatch(r"\w+:.+", token)
        }
        values: dict[str, object] = {key: name.replace(SPACE_PLACEHOLDER, " ") for key, name in selectors}
        values |= {
            "overrides": sorted(token for token in overrides.values() if not token.startswith("~")),
            "only": [name for key, name in selectors if key == "only"],
        }
        if "class" in values:
            values["classes"] = str(values.pop("class")).split(",")
        return cls.parse(values, f"the study's cell {' '.join(tokens)!r}")

    @property
    def run(self) -> RunKey:
        return RunKey(self.overrides, self.data == "second", self.target == "second")

    @property
    def includes_excluded_images(self) -> bool:
        """Whether the query selects test images that the run excluded because they match none of its classes."""
        return self.on == "test" and not {"outside", "ungradable", "not_normal"}.isdisjoint(self.only)

    @property
    def is_static(self) -> bool:
        """Whether the value depends only on the config, so that no training is needed."""
        return self.metric in ("parameters", "megabytes", "layers", "network") or self.metric.startswith("setting.")
