# docker build --tag tokenport .
# docker build --tag tokenport:cuda --target cuda .

ARG BASE=python:3.14-slim-trixie

# Dependencies get a layer of their own, which outlives changes to the source.
FROM ${BASE} AS dependencies
ENV PATH=/opt/tokenport/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_CONSTRAINT=/opt/tokenport/constraints.txt
COPY pyproject.toml constraints.txt /opt/tokenport/
RUN python -m venv /opt/tokenport/venv \
 && python -c 'import sys, tomllib; \
project = tomllib.load(sys.stdin.buffer)["project"]; \
extras = [project["optional-dependencies"][name] for name in sys.argv[1:]]; \
print(*sum(extras, project["dependencies"]), sep="\n")' \
      formats chat tracing </opt/tokenport/pyproject.toml | pip install --requirement /dev/stdin

FROM dependencies AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY core core
COPY service service
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM dependencies AS server
COPY --from=wheel /wheel /opt/tokenport
RUN pip install --no-deps /opt/tokenport/*.whl \
 && useradd --uid 10001 --no-create-home --home-dir /tmp tokenport \
 && install --directory --owner tokenport /var/cache/tokenport

# Numba keys its cache by processor. Naming a level makes the build's kernels fit every machine of
# that level, and the kernels choose their byte shuffles by the features. ENV cannot depend on the
# architecture, so Python sets both as it starts.
ARG CPU_LEVEL=""
RUN level=generic features=; \
    if [ "$(uname -m)" = x86_64 ]; then level=x86-64-v3 features=+ssse3; fi; \
    printf 'import os; os.environ.setdefault("NUMBA_CPU_%s", "%s")\n' \
      NAME "${CPU_LEVEL:-$level}" FEATURES "$features" \
      >"$(echo /opt/tokenport/venv/lib/python*/site-packages)/processor.pth"
USER 10001

# The models to bake in and to serve by default: [NAME=]REPOSITORY[@REVISION], separated by commas.
ARG MODELS=google-bert/bert-base-uncased
ENV TOKENPORT_MODEL=${MODELS} \
    TOKENPORT_CACHE_DIR=/var/cache/tokenport/compiled HF_HOME=/var/cache/tokenport/hub
COPY deploy/warm_up.py deploy/health_check.py /opt/tokenport/
RUN --mount=type=secret,id=hf_token,uid=10001 \
    HF_TOKEN_PATH=/run/secrets/hf_token python /opt/tokenport/warm_up.py
# `docker stop` kills after 10 s, which is more than draining and shutting down take together.
ENV HF_HUB_OFFLINE=1 OTEL_SERVICE_NAME=tokenport TOKENPORT_HOST=* \
    TOKENPORT_DRAIN_SECONDS=2 TOKENPORT_SHUTDOWN_SECONDS=6

EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=120s CMD ["python", "/opt/tokenport/health_check.py"]
ENTRYPOINT ["tokenport", "serve"]

# The wheels bring the CUDA toolkit, and the container runtime brings the driver.
FROM server AS cuda
ARG CUDA=cuda13
USER root
RUN pip install "$(echo /opt/tokenport/*.whl)[${CUDA}]"
USER 10001
# Any other card works too, but has its kernels compiled at each start.
ARG COMPUTE_CAPABILITIES="80 86 89 90 100 120"
RUN python /opt/tokenport/warm_up.py ${COMPUTE_CAPABILITIES}
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CUPY_CACHE_IN_MEMORY=1

# Last, so that it is the default target.
FROM server AS cpu
