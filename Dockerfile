ARG IMAGE_PYTHON=python:3.11-slim-bookworm

FROM $IMAGE_PYTHON AS dependencies
# With 1, packages come only from deploy/wheels/.
ARG IMAGE_OFFLINE=0
WORKDIR /dependencies
# The brackets make that folder optional.
COPY pyproject.toml constraints.txt deploy/requirements.py deploy/wheel[s] ./
RUN python requirements.py > requirements.txt \
    && python -m venv /opt/onceward \
    && PIP_NO_INDEX=$IMAGE_OFFLINE /opt/onceward/bin/pip install --no-cache-dir --find-links . \
        --constraint constraints.txt --requirement requirements.txt

FROM dependencies AS application
COPY . /source
RUN /opt/onceward/bin/pip install --no-index --no-deps --no-build-isolation --root /installed /source

FROM $IMAGE_PYTHON
RUN useradd --uid 10001 --create-home --home-dir /var/lib/onceward onceward
COPY --from=dependencies /opt/onceward /opt/onceward
ENV PATH=/opt/onceward/bin:$PATH ONCEWARD_HOME=/var/lib/onceward
# Commands look for onceward.toml here.
WORKDIR /etc/onceward
USER 10001
EXPOSE 8080
# For `serve`. A worker has no port, so turn the check off there.
HEALTHCHECK --interval=5s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["onceward"]
CMD ["serve", "--host", "0.0.0.0"]
COPY --from=application /installed/opt/onceward /opt/onceward
