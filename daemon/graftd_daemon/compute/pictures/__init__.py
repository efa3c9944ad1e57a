"""Histograms and heatmaps as PNG files."""
