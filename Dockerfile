# docker build --target full -t tierfed .         the cloud, any edge, or a device with PyTorch
# docker build --target lite -t tierfed-lite .    a device, or an edge that only sums

FROM python:3.11-slim AS source
WORKDIR /source
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/tierfed
COPY constraints.txt pyproject.toml README.md LICENSE ./
COPY lite lite
COPY src src

FROM source AS build-lite
RUN /opt/tierfed/bin/pip install --constraint constraints.txt "./lite[edge,private,postgres,s3,functions]"

FROM source AS build-full
# Name an index with PyTorch's CPU build to leave out several gigabytes of CUDA libraries.
ARG TORCH_INDEX=""
RUN /opt/tierfed/bin/pip install --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
RUN /opt/tierfed/bin/pip install --constraint constraints.txt ".[postgres,s3,functions]"

FROM python:3.11-slim AS base
RUN useradd --uid 10001 --user-group --home-dir /data --create-home tierfed
ENV PATH=/opt/tierfed/bin:$PATH TIERFED_HOME=/data PYTHONUNBUFFERED=1 ORT_DISABLE_TELEMETRY=1
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["tierfed"]
CMD ["--help"]

FROM base AS lite
COPY --from=build-lite /opt/tierfed /opt/tierfed

FROM base AS full
COPY --from=build-full /opt/tierfed /opt/tierfed
