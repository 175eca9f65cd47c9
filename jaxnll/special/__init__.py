"""What JAX lacks, or does too slowly or too inexactly."""
