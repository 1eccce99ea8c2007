"""Project a cohort's embeddings to two dimensions with t-SNE."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from fundus.core.errors import UserError


def build_tsne_table(images: pd.Series, embeddings: NDArray[np.floating]) -> pd.DataFrame:
    """Return the content of `tsne.csv`: each image's name and its coordinates `x` and `y`."""
    points = _compute_tsne(embeddings)
    return pd.DataFrame({"image": images, "x": points[:, 0], "y": points[:, 1]})


def _compute_tsne(embeddings: NDArray[np.floating]) -> NDArray[np.float64]:
    if len(embeddings) < 5:
        raise UserError(f"A t-SNE needs at least 5 images, and the cohort has {len(embeddings)}.")
    reduced = PCA(min(50, *embeddings.shape), random_state=0).fit_transform(embeddings)
    return TSNE(perplexity=min(30, (len(embeddings) - 1) / 3), random_state=0).fit_transform(reduced)
