"""The entry point."""

import io
import os
import sys
from importlib import import_module
from itertools import chain
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from onceward.cli import common
from onceward.core.errors import OncewardError, UnknownEffect

GROUPS = {
    "See it work": ("demo", "contrast"),
    "Set up and check": ("scan", "setup", "tokens", "move"),
    "Run": ("servers", "submit"),
    "Look at the ledger": ("queries", "prune"),
    "Decide about effects": ("actions", "bulk", "settle"),
    "Controls": ("controls",),
    "Measure": ("bench",),
}


class _Titled(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, modules in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl(
                    (name, command.get_short_help_str(limit=200))
                    for module in modules
                    for name, command in self.commands.items()
                    if command.callback.__module__ == f"onceward.cli.{module}"
                )


app = typer.Typer(
    cls=_Titled,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in chain(*GROUPS.values()):
    import_module(f"onceward.cli.{_module}")
app.add_typer(common.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"onceward {version('onceward')}")
        raise typer.Exit


@app.callback()
def _onceward(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Stops irreversible actions from happening twice or getting lost."""


def main() -> None:
    _speak_utf8()
    try:
        app(prog_name="onceward")
    except (OncewardError, OSError) as error:
        for line in f"onceward: {error}".splitlines():
            common.err.print(common.plain(line, "red"), soft_wrap=True)
        if isinstance(error, UnknownEffect):
            hint = "`onceward list ID` finds effects by a business id or a workflow id."
            common.err.print(hint, soft_wrap=True)
        sys.exit(2)


def _speak_utf8() -> None:
    """Whatever the locale says, as it often says "C" under cron or in a container."""
    if sys.getfilesystemencoding() == "ascii":
        # Python has already misread the arguments and the environment, and would fail on paths.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
