# What a careful person writes by hand.

# Stands in for pulling a Python image and uv's. It is built before the clock starts.
FROM debian:12-slim AS python
COPY python /opt/python
COPY uv /usr/local/bin/uv
ENV PATH=/opt/python/bin:$PATH

FROM python
ARG UV_DEFAULT_INDEX
COPY requirements.txt /
RUN --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    SSL_CERT_FILE=/run/secrets/ca NETRC=/run/secrets/netrc \
    uv pip install --system --no-cache --requirement /requirements.txt
COPY app /app
