"""From a bound model to a schedule of launches. It needs no driver."""
