# One image for the registry, the orchestrator and workers. Build it from the top of the checkout:
#
#   docker build --file deploy/Dockerfile --tag evalfleet .
#
# deploy/agent.Dockerfile adds an agent's packages to it.

FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/evalfleet \
    && /opt/evalfleet/bin/pip install --no-cache-dir --constraint constraints.txt '.[postgres]'

FROM python:3.11-slim
# tini reaps the processes that an agent leaves behind. bubblewrap is the sandbox for agents that are programs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home evalfleet
COPY --from=build /opt/evalfleet /opt/evalfleet
ENV PATH=/opt/evalfleet/bin:$PATH \
    EVALFLEET_HOME=/home/evalfleet/.evalfleet
USER 10001
WORKDIR /home/evalfleet
EXPOSE 8750
ENTRYPOINT ["tini", "--"]
CMD ["evalfleet", "--help"]
