"""The arithmetic behind quantizing: statistics, ranges and rounding. It knows nothing of passes."""
