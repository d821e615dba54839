"""The entry point."""

import sys

import typer

from onceward.cli import (
    actions,
    bench,
    bulk,
    contrast,
    controls,
    demo,
    reading,
    serving,
    submit,
    verify,
)
from onceward.cli.common import err, plain
from onceward.core.errors import OncewardError

app = typer.Typer(
    help="Stops irreversible actions from happening twice or getting lost.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (demo, contrast, serving, submit, verify, reading, actions, bulk, controls, bench):
    app.add_typer(commands.app)


def main() -> None:
    try:
        app(prog_name="onceward")
    except (OncewardError, OSError) as error:
        for line in f"onceward: {error}".splitlines():
            err.print(plain(line, "red"), soft_wrap=True)
        sys.exit(2)
