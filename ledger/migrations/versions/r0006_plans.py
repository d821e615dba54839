"""Keep the plans of bulk actions."""

import sqlalchemy as sa
from alembic import op

from onceward.ledger.migrations.columns import key, optional, required

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "onceward_plans",
        key("id"),
        *required(sa.Text, "verb"),
        *required(sa.Boolean, "detached"),
        *required(sa.Integer, "matched", "ticked", "changed", "unlisted"),
        *optional(sa.Text, "owner", "run_id", "stopped_because"),
        *optional(sa.Double, "running_until"),
        *required(sa.Double, "updated_at"),
    )
    op.create_table(
        "onceward_plan_steps",
        key("plan_id"),
        key("position", sa.Integer),
        *required(sa.Text, "effect_id", "status"),
        *required(sa.Integer, "version"),
    )
