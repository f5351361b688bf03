"""What each command can be told. A flag, a TOML key and a Python argument share one name."""
