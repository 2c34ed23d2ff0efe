"""How the roles of a job coordinate: through small files in `model_dir/.estrata`."""
