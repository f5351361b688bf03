"""`eval` and `compare`, and the saved suites that they score on."""
