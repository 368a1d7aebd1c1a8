# A standing fleet on one machine. docs/how-to/operations.md says how to write .env, which holds its secrets.
#
#   docker compose build
#   docker compose up --detach --wait --scale worker=4

name: evalfleet

x-evalfleet: &evalfleet
  image: evalfleet
  # The image is built here, so it must never be fetched by name.
  pull_policy: never
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-member: &member
  <<: *evalfleet
  environment:
    EVALFLEET_API_KEY: ${EVALFLEET_API_KEY:?set it in .env}
    EVALFLEET_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
    EVALFLEET_REGISTRY_URL: http://registry:8750
    EVALFLEET_LOG_FORMAT: ${EVALFLEET_LOG_FORMAT:-text}
  depends_on:
    redis: {condition: service_healthy}
    registry: {condition: service_healthy}
  # These processes exit when they cannot go on, so what is left to check is that the registry accepts them.
  healthcheck:
    test: [CMD, evalfleet, status]
    interval: 30s
    timeout: 20s

services:
  redis:
    image: redis:7
    # The broker holds only hints, so it keeps nothing on disk.
    command: [redis-server, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:6379:6379"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 5s

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: evalfleet
      POSTGRES_DB: evalfleet
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    # Docker's 64 MB is too little for parallel queries and VACUUM.
    shm_size: 512mb
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [store]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, evalfleet]
      interval: 5s
      start_period: 60s

  registry:
    <<: *evalfleet
    build: {context: ., dockerfile: deploy/Dockerfile}
    command: [evalfleet, serve, --host, 0.0.0.0, --port, "8750"]
    environment:
      EVALFLEET_API_KEY: ${EVALFLEET_API_KEY:?set it in .env}
      EVALFLEET_READ_KEY: ${EVALFLEET_READ_KEY:-}
      EVALFLEET_WEBHOOK_URL: ${EVALFLEET_WEBHOOK_URL:-}
      EVALFLEET_WEBHOOK_SECRET: ${EVALFLEET_WEBHOOK_SECRET:-}
      EVALFLEET_DATABASE_URL: postgresql://evalfleet:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/evalfleet
      EVALFLEET_LOG_FORMAT: ${EVALFLEET_LOG_FORMAT:-text}
    ports: ["127.0.0.1:8750:8750"]
    networks: [default, store]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8750/healthz', timeout=5)"]
      interval: 5s
      start_period: 60s

  orchestrator:
    <<: *member
    command: [evalfleet, orchestrator]

  worker:
    <<: *member
    image: ${WORKER_IMAGE:-evalfleet}
    command: [evalfleet, worker, --concurrency, "16", --grace-s, "100"]
    # Longer than the grace period, so that there is time to upload results and hand back the rest.
    stop_grace_period: 120s
    env_file:
      # The agent's own settings, such as its model provider's key, and OTEL_EXPORTER_OTLP_*.
      - {path: agent/.env, required: false}

networks:
  # Workers run submitted code, so they have no route to the database.
  store: {internal: true}

volumes:
  postgres:
