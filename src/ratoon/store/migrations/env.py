"""Alembic runs this file, on the connection that `ratoon.store.schema.upgrade` hands it."""

from alembic import context

from ratoon.store.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
