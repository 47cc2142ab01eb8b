# From the repository's root:
#   docker build -f deploy/Dockerfile --target cuda -t warmturn:0.1.0-cuda .
#   docker build -f deploy/Dockerfile --target cpu -t warmturn:0.1.0-cpu .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY pyproject.toml constraints.txt README.md /src/
COPY client/warmturn /src/client/warmturn
COPY server /src/server
RUN python -m venv /opt/warmturn && /opt/warmturn/bin/pip wheel --no-deps --wheel-dir /src/dist /src
# The package would also build without its CPU operator, and then serve more slowly.
RUN python -m zipfile --list /src/dist/*.whl | grep 'kernels/.*\.so '

FROM wheel AS cpu-packages
RUN /opt/warmturn/bin/pip install --constraint /src/constraints.txt "$(echo /src/dist/*.whl)[cpu,otel]"

# The CUDA libraries come as wheels, and the driver from the NVIDIA container runtime.
FROM wheel AS cuda-packages
RUN /opt/warmturn/bin/pip install --constraint /src/constraints.txt "$(echo /src/dist/*.whl)[gpu,otel]"

FROM ${PYTHON_IMAGE} AS runtime
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data warmturn && install -d -o warmturn -g warmturn /data
ENV PATH=/opt/warmturn/bin:$PATH WARMTURN_LISTEN=:50051 WARMTURN_DATA_DIR=/data HF_HOME=/data/hub
USER 10001:10001
WORKDIR /data
EXPOSE 50051
ENTRYPOINT ["warmturn-server"]
CMD ["serve"]

FROM runtime AS cpu
COPY --from=cpu-packages /opt/warmturn /opt/warmturn
ENV WARMTURN_DEVICE=cpu

FROM runtime AS cuda
COPY --from=cuda-packages /opt/warmturn /opt/warmturn
ENV WARMTURN_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
