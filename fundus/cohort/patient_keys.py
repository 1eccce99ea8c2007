"""Normalized keys for patient ids, and for persons: groups of ids that are linked by images of the same eye."""

import re
import unicodedata

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fundus.cohort.cohort import Cohort
from fundus.cohort.labels.label import normalize_text
from fundus.cohort.notes import Note, NoteKind

_WHOLE_NUMBER = re.compile(r"^(\d+)[.,]0+$")


def get_patient_key(patient_id: str) -> str:
    """Normalize an id: `P01` equals `p01`, and `7` equals a spreadsheet's `7.0` but not `007`."""
    return _WHOLE_NUMBER.sub(r"\1", normalize_text(unicodedata.normalize("NFKC", patient_id)))


def get_patient_keys(table: pd.DataFrame) -> pd.Series:
    return table["patient"].map(get_patient_key)


def get_person_keys(table: pd.DataFrame) -> pd.Series:
    """Return a key per row that is equal for linked patients."""
    return table["_person"] if "_person" in table else get_patient_keys(table)


def assign_person_keys(cohort: Cohort, links: pd.DataFrame) -> Cohort:
    """Add the `_person` column. `links` holds the row indices `a` and `b` of each pair of images of one eye."""
    table, keys = cohort.table, get_patient_keys(cohort.table)
    node_indices = pd.Series(pd.factorize(keys)[0], keys.index)
    endpoints = node_indices[links["a"]].to_numpy(), node_indices[links["b"]].to_numpy()
    if (endpoints[0] == endpoints[1]).all():
        return cohort
    graph = coo_array((np.ones(len(links)), endpoints), shape=(len(keys), len(keys)))
    components = pd.Series(connected_components(graph, directed=False)[1][node_indices], keys.index)
    persons = keys.sort_values().groupby(components).transform("first").reindex(keys.index)
    id_counts = keys.groupby(persons).nunique()[lambda counts: counts > 1]
    unit = "images" if (table["patient"] == table["image"]).all() else "patient ids"
    noun = "person" if len(id_counts) == 1 else "people"
    note = (
        f"{id_counts.sum():,} {unit} were found to be {len(id_counts):,} {noun}, by a shared "
        "photograph or the vessels of an eye."
    )
    return cohort.assign_columns(_person=persons).add_notes(Note(note, NoteKind.WARNING))


def merge_linked_images(cohort: Cohort) -> Cohort:
    """Give linked images without a patient id one shared id, so that they count as one patient."""
    table = cohort.table
    if "_person" not in table:
        return cohort
    unknown_ids = table["patient"][table["patient"] == table["image"]].sort_values()
    shared_ids = unknown_ids.groupby(table["_person"]).transform("first")
    return cohort.assign_columns(patient=shared_ids.reindex(table.index).fillna(table["patient"]))
