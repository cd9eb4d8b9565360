# One image for Ray's head, its workers and the MLflow server. From the repository's root:
#   docker build -f cluster/Dockerfile -t registry.example.com/gpan:0.4.0 .
# torch's Linux wheel brings its own CUDA libraries, so a GPU node needs only the driver. That wheel needs a
# Turing GPU or newer (T4, A10, L4, A100, H100), and a driver for CUDA 13. It does not run on a V100 or a P100.
FROM python:3.11-slim-bookworm

# KubeRay's health checks call wget. On VMs, the head's autoscaler sets up workers with ssh and rsync.
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /app
COPY pyproject.toml constraints.txt README.md ./
COPY gpan gpan
COPY search_spaces search_spaces
COPY jobs jobs
RUN pip install --no-cache-dir --constraint constraints.txt '.[cluster]'

# The empty launcher file keeps Ray from asking cloud metadata addresses who hosts it.
RUN useradd --create-home --uid 1000 gpan && echo '{}' > /home/gpan/ray_bootstrap_config.yaml
USER 1000
ENV NUMBA_CACHE_DIR=/tmp/numba \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""
