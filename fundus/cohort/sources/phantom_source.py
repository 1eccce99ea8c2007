"""`datamodule=phantom`: a cohort of synthetic fundus images, saved as ordinary files."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeInt, field_validator

from fundus.cohort.cohort import Cohort
from fundus.cohort.labels.label import NORMAL
from fundus.cohort.notes import Note, NoteKind
from fundus.cohort.sources.source import CohortSource
from fundus.core.console import track_progress
from fundus.core.files import compute_fingerprint, write_atomic
from fundus.core.parallel import map_in_threads
from fundus.core.spec import AbsolutePath
from fundus.core.tables import write_csv
from fundus.imaging import phantom
from fundus.imaging.cache import PixelCache
from fundus.imaging.phantom.camera import Camera, Phantom, View, draw
from fundus.imaging.phantom.lesions import LESION_PAINTERS


class PhantomSource(CohortSource):
    kind: Literal["phantom"]
    patients: int = Field(ge=1, le=1_000_000)
    plant: list[str] = Field(min_length=1)
    cameras: list[Camera] = Field(min_length=1)
    view: View
    side: int = Field(ge=64, le=4096)
    draw_seed: NonNegativeInt
    save_to: AbsolutePath | None

    @field_validator("plant")
    @classmethod
    def _validate_findings(cls, findings: list[str]) -> list[str]:
        if unknown_findings := set(findings) - LESION_PAINTERS.keys():
            raise ValueError(
                f"cannot draw {', '.join(sorted(unknown_findings))}; choose from {', '.join(LESION_PAINTERS)}"
            )
        return findings

    def read(self) -> Cohort:
        directory = self.save_to or PixelCache().ensure_directory(f"phantoms-{self._compute_cache_key()}")
        rows = pd.DataFrame(self._generate_rows())
        if self.save_to or not (directory / "phantoms.csv").exists():
            self._save_images(rows, directory)
        rows.index += 2
        cohort = self._build_cohort(rows.drop(columns="strength"), directory, "the phantoms")
        return cohort.add_notes(
            Note("These are drawn phantoms. The numbers say nothing about real eyes.", NoteKind.WARNING)
        )

    def render_row(self, patient: str, eye: str, label: str, camera: Camera, strength: float, **_: Any) -> Phantom:
        """Render the image and the masks for a row of `phantoms.csv`."""
        seed = (self.draw_seed, int(patient.removeprefix("p")), eye == "left")
        findings = label.split("|")
        return draw(findings, seed=seed, eye=eye, camera=camera, view=self.view, side=self.side, strength=strength)

    def _compute_cache_key(self) -> str:
        source_files = [Path(__file__), *sorted(Path(phantom.__file__).parent.glob("*.py"))]
        settings = self.model_dump(include={"patients", "plant", "cameras", "view", "side", "draw_seed"})
        return compute_fingerprint([settings, *(file.read_text("utf-8") for file in source_files)])

    def _generate_rows(self) -> Iterator[dict[str, Any]]:
        """Yield one row per eye. Every third patient is healthy; the others cycle through the findings in `plant`."""
        finding_cycle = itertools.cycle(self.plant)
        for patient_index in range(self.patients):
            rng = np.random.default_rng((self.draw_seed, patient_index, 2))
            findings = {next(finding_cycle)} if patient_index % 3 else set()
            fellow_findings = set(findings) if rng.random() < 0.7 else set()
            if fellow_findings and rng.random() < 0.15:
                fellow_findings.add(str(rng.choice(self.plant)))
            attributes = {"age": str(rng.integers(30, 90)), "sex": str(rng.choice(["female", "male"]))}
            attributes["camera"] = str(rng.choice(self.cameras))
            for eye, eye_findings in zip(
                rng.permutation(["left", "right"]).tolist(), (findings, fellow_findings), strict=True
            ):
                yield {
                    "image": f"phantom_{patient_index:05}_{eye}.png",
                    "patient": f"p{patient_index:05}",
                    "eye": eye,
                    "label": "|".join(sorted(eye_findings)) or NORMAL,
                    "strength": round(rng.beta(2, 1.2), 3),  # a few are too faint to see
                    **attributes,
                }

    def _save_images(self, rows: pd.DataFrame, directory: Path) -> None:
        def save_image(row: dict[str, Any]) -> None:
            encoded = cv2.imencode(".png", self.render_row(**row).image[..., ::-1])[1]
            write_atomic(directory / row["image"], encoded.tobytes(), private=not self.save_to, durable=False)

        directory.mkdir(parents=True, exist_ok=True)
        list(track_progress(map_in_threads(save_image, rows.to_dict("records")), len(rows), "Drawing phantoms"))
        write_csv(directory / "phantoms.csv", rows, private=not self.save_to)
