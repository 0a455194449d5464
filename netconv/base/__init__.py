"""What every other package uses: errors, limits, temporary files and the version."""
