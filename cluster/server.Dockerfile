# The image for `gpan serve`: no CUDA, no Ray, and only MLflow's client. From the repository's root:
#   docker build -f cluster/server.Dockerfile -t registry.example.com/gpan-server:0.4.0 .
FROM python:3.11-slim-bookworm

WORKDIR /app
COPY constraints.txt cluster/server-requirements.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu \
        --no-deps torch \
    && pip install --no-cache-dir --constraint constraints.txt --requirement server-requirements.txt

COPY pyproject.toml README.md ./
COPY gpan gpan
COPY search_spaces search_spaces
RUN pip install --no-cache-dir --no-deps . && useradd --create-home --uid 1000 gpan

USER 1000
# Numba refuses to compile unless it can write its cache, and in a pod only /tmp is writable.
ENV NUMBA_CACHE_DIR=/tmp/numba
EXPOSE 8080
ENTRYPOINT ["gpan", "serve"]
