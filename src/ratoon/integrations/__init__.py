"""Outside systems. Packages below `commands` reach them only through `ratoon.config.plugins`."""
