#!/usr/bin/env bash
# Builds stand-ins for the official images on a Debian host that can reach no image
# registry, and prints the variables that select them. Run it as root, after `make dev`:
#
#   images=$(deploy/local-images.sh) && eval "$images"
#
# Images are kept by tag. Raise REVISION after changing how one is made.
set -euo pipefail
cd "$(dirname "$0")/.."
exec 3>&1 1>&2

REVISION=1
python=onceward-local/python:$REVISION
postgres=onceward-local/postgres:$REVISION
temporal=onceward-local/temporal:$REVISION

work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
missing() { ! docker image inspect "$1" >/dev/null 2>&1; }

if missing "$python"; then
    command -v debootstrap >/dev/null || { apt-get update -qq; apt-get install -y -qq debootstrap; }
    mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' |
        grep -m1 '/debian/$' || true)}
    # One root serves all three images, because containers may not reach a mirror themselves.
    debootstrap --variant=minbase --include=python3-venv,ca-certificates,postgresql-15 \
        bookworm "$work/root" ${mirror:+"$mirror"} >"$work/log" || { tail "$work/log"; exit 1; }
    ln -s python3 "$work/root/usr/bin/python"
    rm -rf "$work"/root/var/{cache/apt,lib/apt/lists,lib/postgresql}/* \
        "$work"/root/usr/share/{doc,locale,man}/*
    tar -C "$work/root" -c . | docker import --change 'ENV LANG=C.UTF-8' \
        --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' - "$python"
fi

if missing "$postgres"; then
    mkdir "$work/postgres"
    cat >"$work/postgres/entrypoint" <<'SCRIPT'
#!/bin/bash -e
if [ ! -s "$PGDATA/PG_VERSION" ]; then
    initdb --username="$POSTGRES_USER" --pwfile=<(echo "$POSTGRES_PASSWORD") \
        --auth-local=trust --auth-host=scram-sha-256
    echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
    echo "CREATE DATABASE \"$POSTGRES_DB\"" | postgres --single postgres
fi
exec postgres -c listen_addresses='*'
SCRIPT
    chmod 755 "$work/postgres/entrypoint"
    cat >"$work/postgres/Dockerfile" <<DOCKERFILE
FROM $python
COPY entrypoint /usr/local/bin/
RUN install -d -o postgres -m 700 /var/lib/postgresql/data
ENV PGDATA=/var/lib/postgresql/data PATH=/usr/lib/postgresql/15/bin:\$PATH
USER postgres
STOPSIGNAL SIGINT
ENTRYPOINT ["entrypoint"]
DOCKERFILE
    docker build --quiet --force-rm --tag "$postgres" "$work/postgres"
fi

if missing "$temporal"; then
    mkdir "$work/temporal"
    program=$(.venv/bin/python -c 'import asyncio
from onceward.local.programs import installed
print(asyncio.run(installed("temporalio-cli")) / "temporal")')
    cp "$program" "$work/temporal/"
    cat >"$work/temporal/Dockerfile" <<DOCKERFILE
FROM $python
COPY temporal /usr/local/bin/
RUN useradd --uid 1000 --create-home temporal
USER temporal
ENTRYPOINT ["temporal"]
DOCKERFILE
    docker build --quiet --force-rm --tag "$temporal" "$work/temporal"
fi

# The host fetches the wheels, since a container may not reach or trust its package index.
stamp=deploy/wheels/.for-$(cat pyproject.toml constraints.txt | cksum | cut -d' ' -f1)
if [ ! -e "$stamp" ]; then
    rm -rf deploy/wheels
    .venv/bin/python deploy/requirements.py >"$work/requirements.txt"
    .venv/bin/pip download --quiet --dest deploy/wheels --python-version 3.11 --only-binary :all: \
        --constraint constraints.txt --requirement "$work/requirements.txt"
    touch "$stamp"
fi

cat >&3 <<VARIABLES
export IMAGE_PYTHON=$python IMAGE_POSTGRES=$postgres IMAGE_TEMPORAL=$temporal IMAGE_OFFLINE=1
export TESTCONTAINERS_RYUK_DISABLED=true
VARIABLES
