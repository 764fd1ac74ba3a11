# The CPU image. Build it from the repository's root:
#   docker build -f docker/Dockerfile -t quantmill .
FROM python:3.11.14-slim-bookworm AS build

# Where pip also looks for torch. Name an index of CPU builds to spare the image several GB of CUDA libraries.
ARG PIP_EXTRA_INDEX_URL
RUN python -m venv /opt/venv
WORKDIR /source
COPY . .
RUN /opt/venv/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.11.14-slim-bookworm

# /state is open to all, so that `docker run --user` with any id works too.
RUN useradd --uid 1000 --create-home quantmill \
    && install -d -o quantmill /work \
    && install -d -m 1777 /state
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH QUANTMILL_HOME=/state HF_HOME=/state/huggingface USER=quantmill
USER 1000
WORKDIR /work
VOLUME /state
ENTRYPOINT ["quantmill"]
