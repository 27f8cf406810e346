#!/usr/bin/env bash
# The entry point of the stand-in for PostgreSQL's image.
set -euo pipefail

if [[ ! -e $PGDATA/PG_VERSION ]]; then
    initdb --username "$POSTGRES_USER" --pwfile <(echo "$POSTGRES_PASSWORD") --encoding UTF8 --no-locale
    echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
    postgres --single postgres <<<"CREATE DATABASE $POSTGRES_DB"
fi
exec postgres -h '*'
