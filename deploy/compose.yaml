# APP=folder/with/pipelines.py/and/train.py DATA=folder/of/data docker compose -f deploy/compose.yaml up
# The two containers share only the runtime folder: no ipc: host, no shm_size and no network between them.
name: shmfeed

services:
  feed:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve, "pipelines.py:train", --name, train, --memory, 2GiB]
    network_mode: none
    volumes:
      - runtime:/run/shmfeed
      - cache:/var/cache/shmfeed
      - ${APP:?set APP to the absolute path of your code}:/app:ro
      - ${DATA:?set DATA to the absolute path of your data}:/data:ro
    healthcheck:
      test: [CMD, shmfeed, status, train, --interval, "0.05"]
      interval: 10s
      start_period: 30m

  trainer:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        EXTRAS: torch
    entrypoint: [python, train.py]
    depends_on:
      feed:
        condition: service_healthy
    volumes:
      - runtime:/run/shmfeed
      - ${APP:?set APP to the absolute path of your code}:/app:ro

volumes:
  runtime:
  cache:
