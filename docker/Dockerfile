# Two images, built from the repository's root. docs/reference/containers.md has the arguments.
#   docker build -f docker/Dockerfile --target cpu -t quantmill:cpu .
#   docker build -f docker/Dockerfile --target cuda -t quantmill:cuda .
ARG BASE_IMAGE=python:3.11.14-slim-bookworm

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .

FROM build AS build-cpu
# pip's default torch brings several GB of CUDA libraries. Either argument tells pip where a CPU build lies.
# Without them, uv fetches it from PyTorch's own index.
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
RUN --mount=type=secret,id=pip,target=/etc/pip.conf --mount=type=secret,id=certificates \
    if [ -z "$PIP_EXTRA_INDEX_URL$PIP_FIND_LINKS" ]; then \
        pip install --target /opt/uv uv==0.13.15 \
        && /opt/uv/bin/uv pip install --python /opt/venv --no-cache --compile-bytecode \
            --torch-backend cpu --no-deps -c constraints.txt torch; \
    fi
COPY . .
RUN --mount=type=secret,id=pip,target=/etc/pip.conf --mount=type=secret,id=certificates \
    pip install -c constraints.txt '.[server,chat]' \
    && python -c "import torch; assert not torch.version.cuda, 'No CPU torch at PIP_EXTRA_INDEX_URL or PIP_FIND_LINKS'"

FROM build AS build-cuda
# On Linux the default build of torch brings its own CUDA libraries, and needs only the host's driver.
COPY . .
RUN --mount=type=secret,id=pip,target=/etc/pip.conf --mount=type=secret,id=certificates \
    pip install -c constraints.txt '.[server,chat]' \
    && python -c "import torch; assert torch.version.cuda, 'This torch has no CUDA'"

FROM ${BASE_IMAGE} AS base
# /state is the home and is open to all, so that `docker run --user` with any id works too.
RUN useradd --uid 1000 --home-dir /state quantmill \
    && install -d -o quantmill /work \
    && install -d -m 1777 /state
COPY --chmod=755 docker/entrypoint.sh /usr/local/bin/entrypoint.sh
ENV PATH=/opt/venv/bin:$PATH HOME=/state QUANTMILL_HOME=/state HF_HOME=/state/huggingface USER=quantmill
USER 1000
WORKDIR /work
VOLUME /state
ENTRYPOINT ["entrypoint.sh"]

FROM base AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/venv /opt/venv

FROM base AS cpu
COPY --from=build-cpu /opt/venv /opt/venv
