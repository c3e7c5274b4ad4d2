#!/usr/bin/env bash
# Runs the tests, first creating or refreshing .venv. Arguments go to pytest; paths are from the checkout.
set -euo pipefail
root="$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)"
# An install goes on without the native kernels if they do not compile; the tests must not.
export HALFBYTE_REQUIRE_NATIVE=1
export GOMP_SPINCOUNT="${GOMP_SPINCOUNT:-2000}"  # as the command line sets it, for tests that call torch directly
with_tests=1
source "$root/scripts/environment.sh"
cd "$root"
# A file's tests stay together, since they share servers and models. `-n 0` runs all in one process.
exec "$python" -m pytest -n auto --maxprocesses 4 --dist loadfile "$@"
