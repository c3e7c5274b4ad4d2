#!/usr/bin/env bash
# Runs halfbyte from this checkout, first creating or refreshing .venv. Try --help.
set -euo pipefail
root="$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)"
with_tests=
source "$root/scripts/environment.sh"
exec "$python" "$root/server.py" "$@"
