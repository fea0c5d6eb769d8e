# docker compose --file deploy/compose.yaml up          on the CPU
# docker compose --file deploy/compose.yaml up gpu      on an NVIDIA GPU instead
name: tokenport

x-build: &build
  context: ..
  args:
    MODELS: ${MODELS:-google-bert/bert-base-uncased}
    CPU_LEVEL: ${CPU_LEVEL:-}

x-server: &server
  ports:
    # Loopback only. Set TOKENPORT_API_KEY before you publish it further.
    - 127.0.0.1:${PORT:-8000}:8000
  environment:
    - TOKENPORT_API_KEY
    - TOKENPORT_MAX_MEMORY
    - OTEL_EXPORTER_OTLP_ENDPOINT
    - TOKENPORT_DRAIN_SECONDS=3
    - TOKENPORT_SHUTDOWN_SECONDS=25
  pull_policy: build
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than the server's drain and shutdown times together.
  stop_grace_period: 35s

services:
  cpu:
    <<: *server
    image: tokenport
    build: { <<: *build, target: cpu }

  gpu:
    <<: *server
    profiles: [gpu]
    image: tokenport:cuda
    build: { <<: *build, target: cuda }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
