"""From labels and predictions to metrics, slices, intervals, drift and a report."""
