# The API, Postgres and workers. docs/service.md has the steps; in short:
#   echo "POSTGRES_PASSWORD=$(openssl rand -hex 24)" > .env
#   echo "PARITY_SECRET_KEY=$(openssl rand -hex 32)" >> .env
#   docker compose run --rm api token create admin --scope admin
#   docker compose up --detach       # with --profile gpu for a CUDA worker too
name: parity

x-settings: &settings
  PARITY_DATABASE_URL: postgresql://parity@postgres:5432/parity
  # Apart from the URL, so that it may hold any character.
  PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
  PARITY_PUBLIC_URL: ${PARITY_PUBLIC_URL:-http://localhost:8000}

x-parity: &parity
  build: {context: ., dockerfile: docker/Dockerfile, target: cpu}
  environment: *settings
  # Any other PARITY_* setting goes there too.
  env_file: [{path: .env, required: false}]
  depends_on:
    postgres: {condition: service_healthy}
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *parity
  command: [worker]
  volumes: ["cache:/home/parity/.cache"]
  # Docker's defaults forbid the sandbox that commits and uploaded code run in: see docs/service.md.
  security_opt:
    - no-new-privileges:true
    - seccomp=unconfined
    - apparmor=unconfined
    - systempaths=unconfined
  # Longer than PARITY_DRAIN_TIMEOUT, after which a worker gives its jobs back.
  stop_grace_period: 75s

services:
  postgres:
    image: postgres:17.5-bookworm
    environment:
      POSTGRES_USER: parity
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP: while it first sets itself up, it answers on its local socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, parity]
      interval: 5s
      retries: 12
    restart: unless-stopped

  api:
    <<: *parity
    command: [serve, --no-worker]
    # Loopback, for a proxy that adds TLS. PUBLISH=8000 opens it to the network.
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]

  worker:
    <<: *worker
    # Here and not in --scale, which the next `up` forgets.
    deploy: {replicas: "${WORKERS:-1}"}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    # One worker with a slot for each card: copies of a container would all be given the first.
    command: [worker, --slots, "${GPUS:-1}"]
    build: {context: ., dockerfile: docker/Dockerfile, target: cuda}
    # NCCL passes data between ranks through shared memory, of which Docker gives 64 MB.
    shm_size: 2gb
    volumes:
      - cache:/home/parity/.cache
      - spare-proc:/run/spare-proc:nocopy
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  database:
  # Pretrained weights and compiled kernels. Losing it costs only time.
  cache:
  # NVIDIA's runtime covers part of /proc, and the sandbox needs a whole one: see docs/service.md.
  spare-proc:
    driver_opts: {type: proc, device: proc, o: "nosuid,nodev,noexec,hidepid=2"}
