"""What every other folder leans on: errors, random streams, saved state and observation layouts."""
