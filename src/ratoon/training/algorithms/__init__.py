"""The ways of learning, a file each. `ratoon.config.plugins.ALGORITHMS` lists them."""
