# From the root of a checkout: docker build -f deploy/Dockerfile -t shmfeed .
FROM python:3.11-slim

# A trainer's image adds its framework: --build-arg EXTRAS=torch
ARG EXTRAS=all
COPY pyproject.toml README.md /src/
COPY shmfeed /src/shmfeed
RUN pip install --no-cache-dir "/src[${EXTRAS}]" \
    && useradd --uid 1000 --create-home trainer \
    && install -d -o trainer -m 0700 /run/shmfeed /var/cache/shmfeed

ENV SHMFEED_RUNTIME_DIR=/run/shmfeed SHMFEED_CACHE=/var/cache/shmfeed
USER 1000
WORKDIR /app
ENTRYPOINT ["shmfeed"]
CMD ["--help"]
