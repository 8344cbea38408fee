# A server for CPUs. docs/deployment.md says how to run it.
FROM debian:bookworm-slim AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir "setuptools>=77,<100" "paddlepaddle>=3.2.2,<3.4"
COPY . /source
RUN /opt/venv/bin/pip install --no-cache-dir --no-build-isolation /source

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libgomp1 python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 serve \
    && install -d -o serve -g serve /models
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/models FD_WEIGHT_CACHE=/models/weight-cache
USER 10001
EXPOSE 8000
# The first start downloads the model. A restart of the engine must not count as a failure.
HEALTHCHECK --start-period=30m --interval=30s --retries=10 \
    CMD ["python3", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
# tini clears away the workers that a killed engine leaves behind.
ENTRYPOINT ["tini", "--", "fastdeploy-mtp", "serve", "--host", "0.0.0.0"]
