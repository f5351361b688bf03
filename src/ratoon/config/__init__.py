"""How settings are declared and layered, and the registries of what can be plugged in."""
