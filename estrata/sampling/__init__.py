"""Stratified sampling: strata, the pilot model, the Beam transform and a stored sample."""
