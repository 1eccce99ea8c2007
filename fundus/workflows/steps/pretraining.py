"""Report notes on a backbone's license and pretraining data."""

import re
from collections.abc import Iterable, Iterator

from fundus.cohort.notes import Note, NoteKind
from fundus.cohort.sources.source import CohortSource
from fundus.models.spec import BackboneConfig


def iter_pretraining_notes(backbones: Iterable[BackboneConfig], source: CohortSource) -> Iterator[str]:
    """Yield each license, and a warning if a pretraining dataset's name occurs in the source's name or paths."""
    sources = getattr(source, "cohorts", {"": source}).values()
    source_text = " ".join(str(getattr(item, key, "")) for item in sources for key in ("name", "path", "images"))
    descriptions = dict.fromkeys(
        (backbone.title, backbone.licence, backbone.pretrained_on) for backbone in backbones if backbone.weights
    )
    for title, license_name, dataset_names in descriptions:
        yield f"The weights of {title} have the license: {license_name or 'not given'}."
        for dataset_name in dataset_names:
            if re.search(rf"(?<![a-z]){re.escape(dataset_name)}(?![a-z])", source_text, re.IGNORECASE):
                yield Note(
                    f"{title} was pretrained on the images of {dataset_name}, so results on it are optimistic.",
                    NoteKind.WARNING,
                )
