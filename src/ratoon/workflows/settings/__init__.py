"""Every setting of every command. A flag, a TOML key and a Python argument share one name."""
