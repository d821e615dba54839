"""No table changes, but an older process would misread the rows, so it must stop.

A short history has no snapshot, and a decision leaves out the checks that found nothing.
"""

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    pass
