# From the repository's root:
#   docker build -f examples/clusters/Dockerfile -t rankwise .
#   docker run --rm --gpus all --shm-size 1g -v "$PWD:/job" rankwise python train.py
# For CPUs, build with --build-arg EXTRAS=cpu.
# Not run: no Docker was at hand.
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.11-slim-bookworm
ARG EXTRAS=cuda,mpich
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[$EXTRAS]"
WORKDIR /job
# One rank per GPU. Options such as `-n 2` go in front of the command.
ENTRYPOINT ["rankwise", "run"]
