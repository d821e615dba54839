"""Drop what let processes of several releases share a ledger.

Every older process writes one of these two columns in each commit, so none can commit afterwards.
"""

from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    # The released migration to format 2 made this trigger.
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP TRIGGER IF EXISTS onceward_events_guard")
    else:
        op.execute("DROP TRIGGER IF EXISTS onceward_events_guard ON onceward_events")
        op.execute("DROP FUNCTION IF EXISTS onceward_outdated")
    op.drop_index("onceward_effects_due", "onceward_effects")
    op.drop_column("onceward_effects", "check_at")
    op.drop_column("onceward_events", "format")
    op.execute("DELETE FROM onceward_marks WHERE name = 'upgraded'")
