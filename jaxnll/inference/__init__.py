"""What follows from raw outputs and targets alone: ensembles, initialisation, calibration."""
