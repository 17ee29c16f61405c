# From the repository's root: docker build -f deploy/Dockerfile -t sensorcast .
FROM python:3.14-slim-trixie

# Networks are compiled at run time, for the host's CPU, which requires g++.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# PyTorch's CPU build is gigabytes smaller. For a GPU, pass the index of a CUDA build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" "torch>=2.16,<2.17"

COPY pyproject.toml README.md /src/
COPY stream /src/stream
RUN pip install --no-cache-dir /src

RUN useradd --uid 10001 --home-dir /cache --create-home sensorcast
USER 10001
# Only /cache and /tmp are written to. The default http.host, loopback, is unreachable from outside
# the container.
ENV XDG_CACHE_HOME=/cache NUMBA_CACHE_DIR=/cache/numba SENSORCAST_HTTP__HOST=0.0.0.0
WORKDIR /cache
EXPOSE 9464
ENTRYPOINT ["sensorcast"]
CMD ["run", "/etc/sensorcast/config.yaml"]
