#!/bin/bash
# Queues the jobs and prints their ids. Running it again does only what is missing or failed.
set -euo pipefail
cd "$(dirname "$0")"

extract=$(sbatch --parsable extract.sbatch)
extract=${extract%%;*}
{% if trains %}
# afterany, so that a task with a bad slide does not hold training back.
train=$(sbatch --parsable --dependency="afterany:$extract" train.sbatch) || {
    scancel "$extract"
    exit 1
}
echo "$extract ${train%%;*}"
{% else %}
echo "$extract"
{% endif %}
