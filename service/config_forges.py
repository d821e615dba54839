"""GitHub and Gitea destinations from their tables."""

from collections.abc import Callable, Mapping
from functools import partial

from onceward.destinations import forge
from onceward.destinations.base import Destination
from onceward.service.config_tables import TEXT, Shape, Table

_COMMON = dict.fromkeys(("kind", "repository", "token", "url", "author", "body"), TEXT)
_ISSUES = {"title": TEXT, "labels": Shape("a list of labels", lambda value: type(value) is list)}
_COMMENTS = {"issue": TEXT}


def _forge(
    build: Callable[..., Destination], own: Mapping[str, Shape], name: str, table: Table
) -> Destination:
    # That module imports this one, for its table of kinds.
    from onceward.service.config_destinations import TERMS, Environment

    options = table.read({**_COMMON, **own, **TERMS}, "repository", "token")
    environment = Environment()
    if options.pop("kind").startswith("gitea") or "url" in options:
        options["url"] = environment.url(table)
    options["token"] = environment.secret(table, "token", options["token"])
    with table.blamed():
        return build(name, **options)


FORGE_KINDS: dict[str, Callable[[str, Table], Destination]] = {
    "github-issues": partial(_forge, forge.GitHubIssues, _ISSUES),
    "github-comments": partial(_forge, forge.GitHubComments, _COMMENTS),
    "gitea-issues": partial(_forge, forge.GiteaIssues, _ISSUES),
    "gitea-comments": partial(_forge, forge.GiteaComments, _COMMENTS),
}
