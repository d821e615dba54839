"""No table changes. A payload may be encoded, and a hash salted, which older code would misread."""

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    pass
