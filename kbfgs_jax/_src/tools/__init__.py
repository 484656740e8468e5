"""What users call around a run: inspection, tuning, warm starts and shardings."""
