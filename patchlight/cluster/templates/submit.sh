#!/bin/bash
# Queues the jobs and prints their ids. Running it again does only what is missing or failed.
set -euo pipefail
cd "$(dirname "$0")"

array=$(sbatch --parsable {{ first }})
array=${array%%;*}
{% if trains %}
# afterany, so that a task with a bad slide does not hold training back.
train=$(sbatch --parsable --dependency="afterany:$array" train.sbatch) || {
    scancel "$array"
    exit 1
}
echo "$array ${train%%;*}"
{% else %}
echo "$array"
{% endif %}
