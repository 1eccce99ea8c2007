"""Attribution heatmaps, feature maps and embedding projections."""
