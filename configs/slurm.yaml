# patchlight submit slides/ --labels labels.csv --out results/ --config configs/slurm.yaml

encoder: uni2-h
partition: gpu
shards: 100            # Tasks in the job array.
gpus: 1                # For each task, as are the next three.
cpus: 8
memory: 32G
time: "4:00:00"        # A task that runs out of time is queued again and goes on.
image: patchlight.sif  # Leave this out to use the Python that runs `submit`.
