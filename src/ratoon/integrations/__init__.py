"""Outside systems. The rest of Ratoon reaches them only through `ratoon.config.plugins`."""
