"""From labels and predictions to metrics, slices, intervals, comparison, drift and a report.

Start at `evaluate.evaluate`. This package needs no job and does not import TensorFlow.
"""
