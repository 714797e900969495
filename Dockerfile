# docker build --tag spend-watchdog .
# It runs as an ordinary user, and writes only to /var/lib/spend-watchdog and /tmp. See docs/guides/containers.md.
ARG BASE=python:3.11-slim

FROM $BASE AS build
RUN python3 -m venv /opt/spend-watchdog
COPY . /source
# The locked versions. Their hashes are left out, because with them pip refuses to install a folder.
RUN sed -e '/--hash=/d' -e 's/ \\$//' /source/requirements.lock > /tmp/constraints.txt \
    && /opt/spend-watchdog/bin/pip install --no-cache-dir --constraint /tmp/constraints.txt /source

FROM $BASE
COPY --from=build /opt/spend-watchdog /opt/spend-watchdog
# A new volume takes its owner from this folder.
RUN mkdir -p /var/lib/spend-watchdog && chown 10001:10001 /var/lib/spend-watchdog
ENV PATH=/opt/spend-watchdog/bin:$PATH \
    TZ=UTC \
    CREDENTIALS_DIRECTORY=/run/secrets \
    SPEND_WATCHDOG_CONFIG=/etc/spend-watchdog/config.yaml \
    SPEND_WATCHDOG_COMMAND_PREFIX="docker exec {hostname}"
USER 10001:10001
VOLUME /var/lib/spend-watchdog
ENTRYPOINT ["spend-watchdog"]
CMD ["run", "--watch-config"]
