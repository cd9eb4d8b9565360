#!/usr/bin/env bash
# A Ray head on this machine, on loopback, until Ctrl-C. Flags go to `ray start`, as in --num-cpus 4.
set -euo pipefail
cd "$(dirname "$0")/.."
make --silent .venv/ready
exec .venv/bin/gpan head "$@"
