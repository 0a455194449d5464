"""Looks into a session, for validation, profiles, tuning and `inspect --plan`."""
