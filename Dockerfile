# Serves the RUN or MODEL that is mounted at /model. docs/http.md has the commands.
FROM python:3.12-slim

# The index of PyTorch's CPU builds saves the several GB of CUDA that the default build brings.
ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

ARG EXTRAS=serve,faiss
COPY pyproject.toml README.md LICENSE /jagrec/
COPY src /jagrec/src
RUN pip install --no-cache-dir "/jagrec[$EXTRAS]" && rm -r /jagrec && mkdir -m 1777 /cache

# Any user may run it, also one with no name in the image.
ENV XDG_CACHE_HOME=/cache USER=jagrec
USER 65534
EXPOSE 8000
HEALTHCHECK --start-period=5m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["jagrec", "serve", "/model", "--host", "0.0.0.0"]
