"""The command, in a process that kills itself just before its n-th commit."""

import itertools
import os
import signal

from sqlalchemy import Engine, event

from onceward.cli.main import main

commits = itertools.count(1)


@event.listens_for(Engine, "commit")
def strike(_):
    if next(commits) == int(os.environ["KILLED_AT"]):
        signal.raise_signal(signal.SIGKILL)


main()
