"""What every other package uses: errors, checks of calls, limits, temporary files, the version and the like."""
