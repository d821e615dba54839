"""An operator's standing orders."""

from typing import TYPE_CHECKING, Annotated

import typer

from onceward.cli.common import Json, LedgerUrl, out, plain, print_json
from onceward.cli.operating import By, Reason, operate, signed
from onceward.core.callers import Signature
from onceward.core.controls import Control, Order, Target
from onceward.core.errors import InvalidEffect

if TYPE_CHECKING:
    from onceward.service.operator import Operator

app = typer.Typer()

Only = Annotated[str | None, typer.Option(help="Only this one.")]


def _order(
    order: Order, lift: bool, aim: tuple[Target, str], by: Signature, ledger: str | None, json: bool
) -> None:
    from onceward.service import views

    async def give(operator: "Operator") -> Control | None:
        if not lift:
            return await operator.place(order, *aim, by)
        await operator.lift(order, *aim, by)
        return None

    placed = operate(ledger, give)
    if json:
        print_json(views.control(placed) if placed else {"message": "Lifted."})
    else:
        out.print(plain(f"In force: {placed}" if placed else "Lifted."))


def _add_aimed(name: str, order: Order, lift: bool, meaning: str) -> None:
    @app.command(name, help=f"{meaning} Applies to everything unless an option narrows it.")
    def aimed(
        reason: Reason,
        type: Only = None,
        scope: Only = None,
        destination: Only = None,
        effect: Only = None,
        by: By = None,
        ledger: LedgerUrl = None,
        json: Json = False,
    ) -> None:
        given = {
            Target.TYPE: type,
            Target.SCOPE: scope,
            Target.DESTINATION: destination,
            Target.EFFECT: effect,
        }
        aims = [(target, value) for target, value in given.items() if value is not None]
        if len(aims) > 1:
            raise InvalidEffect(aims[1][0], f"can't be combined with --{aims[0][0]}")
        _order(order, lift, aims[0] if aims else (Target.ALL, ""), signed(by, reason), ledger, json)


def _add_named(command: str, target: Target, meaning: str) -> None:
    @app.command(command, help=meaning)
    def named(
        name: str, reason: Reason, by: By = None, ledger: LedgerUrl = None, json: Json = False
    ) -> None:
        _order(Order.BLOCK, False, (target, name), signed(by, reason), ledger, json)


def _add_restore(command: str, lift: bool, meaning: str) -> None:
    @app.command(command, help=meaning)
    def restore(
        reason: Reason, by: By = None, ledger: LedgerUrl = None, json: Json = False
    ) -> None:
        _order(Order.RESTORE, lift, (Target.ALL, ""), signed(by, reason), ledger, json)


_add_aimed("pause", Order.PAUSE, False, "Make sends wait, while probes go on.")
_add_aimed("resume", Order.PAUSE, True, "Lift a pause.")
_add_aimed("block", Order.BLOCK, False, "Deny requests, including those that already wait.")
_add_aimed("unblock", Order.BLOCK, True, "Lift a block.")
_add_named("revoke-grant", Target.GRANT, "Deny every request made under a grant, for good.")
_add_named("cancel-branch", Target.BRANCH, "Deny a branch and its descendants, for good.")
_add_restore("declare-restore", False, "Say that the ledger may have lost its newest commits.")
_add_restore("end-restore", True, "Trust the ledger for new effects. Held ones stay held.")


@app.command()
def controls(ledger: LedgerUrl = None, json: Json = False) -> None:
    """List the pauses, blocks and restores in force."""
    from onceward.ledger.controls import in_force
    from onceward.service import views

    found = operate(ledger, lambda operator: operator.ledger.read(in_force))
    if json:
        print_json({"controls": [views.control(each) for each in found]})
        return
    for line in [f"{views.moment(each.at)}  {each}" for each in found] or ["None in force."]:
        out.print(plain(line))
