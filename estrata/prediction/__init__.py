"""Any SavedModel as a predictor of rows."""
