# The evalfleet image, with an agent's packages. Build it with your project as the context:
#
#   docker build --file deploy/agent.Dockerfile --tag evalfleet-agent examples/orders
#
# Workers use only the packages, since each experiment brings its own code. The nightly job submits /project.
# Keep your secrets out of the image with a .dockerignore in your project.

FROM evalfleet
USER root
WORKDIR /project
COPY --chown=10001 . .
RUN if [ -f requirements.txt ]; then pip install --no-cache-dir --requirement requirements.txt; fi && pip check
USER 10001
WORKDIR /home/evalfleet
