#!/bin/bash
#SBATCH --job-name=patchlight-{{ words[0] }}
{% if tasks %}
#SBATCH --array=0-{{ tasks - 1 }}{{ "%%%d" % settings.throttle if settings.throttle }}
#SBATCH --output=logs/{{ words[0] }}-%A-%a.log
{% else %}
#SBATCH --output=logs/train-%j.log
{% endif %}
{% for name in ("partition", "account", "qos", "constraint") if settings[name] %}
#SBATCH --{{ name }}={{ settings[name]|quoted }}
{% endfor %}
{% if settings.gpus %}
#SBATCH --gres=gpu:{{ settings.gpu_type ~ ":" if settings.gpu_type }}{{ gpus }}
{% endif %}
#SBATCH --cpus-per-task={{ settings.cpus }}
#SBATCH --mem={{ settings.memory }}
#SBATCH --time={{ settings.time }}
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
{% for option in settings.sbatch %}
#SBATCH --{{ option|quoted }}
{% endfor %}

{% for name, value in variables.items() %}
export {{ name }}={{ value|quoted }}
{% endfor %}

# Slurm signals shortly before the time limit. The next attempt skips what is finished.
requeue() {
    if ((${SLURM_RESTART_COUNT:-0} < {{ most_requeues }})); then
        echo "Out of time, so queued again."
        scontrol requeue {{ '"${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"' if tasks else '"$SLURM_JOB_ID"' }}

    fi
}
trap requeue USR1

{% for line in program %}
{{ "    " if not loop.first }}{{ line|map("quoted")|join(" ") }} \
{% endfor %}
{% for word in words %}
    {{ word|quoted }} {{ "\\" if tasks or not loop.last else "&" }}
{% endfor %}
{% if tasks %}
    --shard="$SLURM_ARRAY_TASK_ID/{{ tasks }}" &
{% endif %}
work=$!

# The work runs in the background because bash holds a trap back until a command has ended.
wait "$work"
status=$?
if kill -0 "$work" 2>/dev/null; then
    wait "$work"
    status=$?
fi
exit "$status"
