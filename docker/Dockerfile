# docker build --file docker/Dockerfile --tag patchlight .
#
# torch's own wheels carry the CUDA libraries, so a plain base will do; the host gives the driver.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# Compiling an encoder needs a C compiler and Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# The address of PyTorch's index for another CUDA, such as cu126. Without it, torch is for CUDA 13.
ARG TORCH_INDEX=
ENV PATH=/opt/patchlight/bin:/usr/local/bin:/usr/bin:/bin
COPY docker/requirements.txt docker/torch.txt /tmp/source/
RUN python3 -m venv /opt/patchlight \
    && pip install --no-cache-dir --no-deps --requirement /tmp/source/requirements.txt \
    && pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
        --requirement /tmp/source/torch.txt

COPY pyproject.toml README.md LICENSE /tmp/source/
COPY patchlight /tmp/source/patchlight
RUN pip install --no-cache-dir --no-deps /tmp/source \
    && pip check \
    && rm -rf /tmp/source \
    && mkdir --parents /weights/hub /data

# Nothing here needs a known user id or a writable root. No cache in /tmp has a fixed name:
# Apptainer shares /tmp among a node's users. It replaces HOME with the user's own, whose Python
# packages must not shadow these. It also passes in each variable of the host that is not set here,
# and a cluster's modules set PYTHONPATH, PYTHONHOME and CC.
ENV HOME=/tmp \
    HF_HUB_CACHE=/weights/hub \
    PYTHONNOUSERSITE=1 \
    PYTHONPATH="" \
    PYTHONHOME="" \
    CC=gcc \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
WORKDIR /data
ENTRYPOINT ["patchlight"]
CMD ["--help"]
