# Any Debian-based image with Python 3.11 or newer will do, on any architecture.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN python3 -c 'import ensurepip' 2> /dev/null \
    || { apt-get update && apt-get install -y --no-install-recommends python3-venv; }
COPY . /source
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --only-binary :all: \
        --constraint /source/deploy/constraints.txt /source \
    && /opt/venv/bin/pip uninstall -y setuptools pip

FROM ${BASE}
# The root is read-only in a pod, so the standard library's bytecode has to be there already.
RUN apt-get update \
    && apt-get install -y --no-install-recommends kmod libudev1 pci.ids \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && python3 -m compileall -q -x /test "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENTRYPOINT ["vfio-device-plugin"]
CMD ["serve"]
