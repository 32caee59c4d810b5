#!/usr/bin/env bash
# Starts this host's server, runs torchrun, and stops the server however torchrun ends. Run it on each host:
#
#   deploy/torchrun.sh pipelines.py:train --memory 2GiB -- --standalone --nproc-per-node 8 train.py
#
# Arguments before -- go to `shmfeed serve`, and the rest to torchrun. In train.py:
#
#   feed = shmfeed.connect(os.environ["SHMFEED_NAME"], rank="auto")
set -euo pipefail

serve=()
while [[ $# -gt 0 && $1 != -- ]]; do
    serve+=("$1")
    shift
done
if [[ ${#serve[@]} -eq 0 || $# -lt 2 ]]; then
    echo "usage: $0 SERVE_ARGUMENTS... -- TORCHRUN_ARGUMENTS..." >&2
    exit 2
fi
shift

# Jobs that share a host must not share a name.
export SHMFEED_NAME=${SHMFEED_NAME:-job-$$}
shmfeed serve "${serve[@]}" --name "$SHMFEED_NAME" --detach
trap 'shmfeed stop "$SHMFEED_NAME" || true' EXIT

# In the background, because bash handles a signal only between commands, or in `wait`.
torchrun "$@" &
trainer=$!
trap 'kill -TERM "$trainer"; wait "$trainer"' TERM INT HUP
wait "$trainer"
