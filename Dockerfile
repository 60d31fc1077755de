# docker build -t bdql .                      gymnasium, with D4RL's physics restored
# docker build -t bdql-d4rl --target d4rl .   also the original gym, d4rl and mujoco-py (x86-64)
FROM python:3.14-slim-bookworm AS base

# g++ is for torch.compile; OSMesa is for video without a screen.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libosmesa6 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --create-home --uid 1000 bdql \
    && install -d -o bdql /work /work/runs /data
ENV PATH=/opt/venv/bin:$PATH D4RL_DATASET_DIR=/data

# The default PyTorch has CUDA. For a small CPU image, set this to https://download.pytorch.org/whl/cpu
ARG TORCH_INDEX=""
COPY requirements.txt /src/
RUN pip install --no-cache-dir ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} -r /src/requirements.txt
COPY . /src
RUN pip install --no-cache-dir --no-deps /src

WORKDIR /work
ENTRYPOINT ["bdql"]


FROM base AS d4rl

ADD --checksum=sha256:a436ca2f4144c38b837205635bbd60ffe1162d5b44c87df22232795978d7d012 \
    https://github.com/google-deepmind/mujoco/releases/download/2.1.0/mujoco210-linux-x86_64.tar.gz /src/
ENV MUJOCO_PY_MUJOCO_PATH=/opt/mujoco210 LD_LIBRARY_PATH=/opt/mujoco210/bin MUJOCO_PY_FORCE_CPU=1 \
    D4RL_SUPPRESS_IMPORT_ERROR=1
# mujoco-py compiles at its first import, and takes a lock in its own folder at every import.
# Cython 3 accepts its callbacks only with the directive that `sed` adds.
# hadolint ignore=DL3008
RUN tar -xzf /src/mujoco210-linux-x86_64.tar.gz -C /opt \
    && apt-get update \
    && apt-get install -y --no-install-recommends libgl-dev libosmesa6-dev patchelf \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir --no-deps -r /src/requirements-d4rl.txt \
    && package=/opt/venv/lib/python3.14/site-packages/mujoco_py \
    && sed -i '1i # cython: legacy_implicit_noexcept=True' "$package/cymj.pyx" \
    && python -c "import mujoco_py" \
    && chmod -R a+rwX "$package/generated"
USER 1000
VOLUME ["/data", "/work/runs"]
CMD ["sweep", "paper", "--out", "runs/paper-d4rl", "--set", "simulator=d4rl"]


FROM base AS default

USER 1000
VOLUME ["/data", "/work/runs"]
CMD ["sweep", "paper"]
