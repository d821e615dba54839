"""Runs inside the transaction that `schema.migrate` has opened and locked."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"], version_table="onceward_version"
)
context.run_migrations()
