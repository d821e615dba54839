"""Pruning the ledger."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from onceward.cli import lazy
from onceward.cli.common import app, progress_bar, spread
from onceward.cli.operator import DryRunOptions, operate
from onceward.core.model.declaration import seconds


@app.command()
@spread
def prune(
    older_than: Annotated[str, typer.Option(help='How long unchanged, such as "90d".')],
    options: DryRunOptions,
    archive: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="First add their evidence to this JSONL file."),
    ] = None,
) -> None:
    """Shrink old, settled effects to tombstones. A dry run unless you add --execute."""
    age, by = seconds("--older-than", older_than), options.signature

    async def work(operator: "lazy.Operator") -> tuple[int, int]:
        pruned = kept = 0
        with ExitStack() as stack:
            save_first = None
            if archive and by:
                file = stack.enter_context(lazy.export.appending(archive))
                save_first = partial(lazy.export.archive, operator.ledger, file)
            advance = stack.enter_context(progress_bar("Pruning" if by else "Counting", None))
            async for done, left in lazy.pruning.pages(operator.ledger, age, by, save_first):
                pruned, kept = pruned + done, kept + left
                for _ in range(done):
                    advance()
        return pruned, kept

    pruned, kept = operate(options.ledger, work)
    verb = "pruned" if by else "to prune"
    summary = f"{pruned:,} {verb}, and {kept:,} as old that are still needed."
    options.report({"pruned": pruned, "kept": kept}, summary)
