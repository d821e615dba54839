# Onceward on one host. See docs/guides/deployment.md.

x-onceward: &onceward
  image: ${IMAGE_ONCEWARD:-onceward:local}
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

x-environment: &environment
  ONCEWARD_LEDGER: postgresql://onceward@postgres/onceward
  ONCEWARD_TEMPORAL_UI: http://127.0.0.1:${PORT_TEMPORAL_UI-8233}
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?put POSTGRES_PASSWORD in .env}
  TEMPORAL_ADDRESS: temporal:7233

x-node: &node
  # Longer than the longest send_timeout, so that a send in flight is recorded.
  stop_grace_period: 60s
  depends_on:
    postgres: { condition: service_healthy }
    temporal: { condition: service_healthy }

services:
  postgres:
    image: ${IMAGE_POSTGRES:-postgres:16}
    restart: unless-stopped
    environment:
      POSTGRES_USER: onceward
      POSTGRES_DB: onceward
      POSTGRES_PASSWORD: *password
    volumes: [ledger:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, because the server that initialises the database listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=onceward]
      interval: 2s
      start_period: 60s

  temporal:
    image: ${IMAGE_TEMPORAL:-temporalio/temporal:1.8.2}
    restart: unless-stopped
    command:
      - server
      - start-dev
      - --ip=0.0.0.0
      - --log-level=error
      - --db-filename=/home/temporal/temporal.db
      - --sqlite-pragma=journal_mode=WAL
      - --sqlite-pragma=synchronous=FULL
      - --dynamic-config-value=history.transferProcessorMaxPollRPS=1000
      - --dynamic-config-value=history.timerProcessorMaxPollRPS=1000
    # The one folder that the image's user owns.
    volumes: [temporal:/home/temporal]
    ports:
      - 127.0.0.1:${PORT_TEMPORAL-7233}:7233
      - 127.0.0.1:${PORT_TEMPORAL_UI-8233}:8233
    healthcheck:
      test: [CMD, temporal, workflow, count, --address=127.0.0.1:7233]
      interval: 5s
      start_period: 60s

  service:
    <<: [*onceward, *node]
    build:
      context: .
      args: [IMAGE_PYTHON, IMAGE_OFFLINE]
    environment:
      <<: *environment
      # If empty, they are generated and kept in the volume.
      ONCEWARD_TOKEN: ${ONCEWARD_TOKEN:-}
      ONCEWARD_OPERATOR_TOKEN: ${ONCEWARD_OPERATOR_TOKEN:-}
    volumes:
      - &config ./deploy/onceward.toml:/etc/onceward/onceward.toml:ro
      - tokens:/var/lib/onceward
    ports: ["127.0.0.1:${PORT_SERVICE-8080}:8080"]

  worker:
    <<: [*onceward, *node]
    command: [worker]
    environment: *environment
    volumes: [*config]
    healthcheck: { disable: true }
    deploy: { replicas: 2 }

  # An imitation of a provider. It forgets its orders when it stops.
  reference:
    <<: *onceward
    command: [reference, --host, 0.0.0.0]
    ports: ["127.0.0.1:${PORT_REFERENCE-9000}:9000"]
    healthcheck: { disable: true }

volumes:
  ledger:
  temporal:
  tokens:
