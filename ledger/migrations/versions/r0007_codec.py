"""A type that a payload codec covers has a salt, and its payloads may be encoded."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("onceward_types", sa.Column("salt", sa.Text))
