# Build from the top of the checkout:
#
#   docker build -f docker/Dockerfile -t gossip-mpi .
#   docker build -f docker/Dockerfile -t gossip-mpi:cuda --build-arg DEVICE=cuda .
#
# BASE may be any Debian or Ubuntu image whose Python is 3.10 or later.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM ${BASE}

# ssh is for jobs across containers. Installing its server makes host keys, which every copy of
# the image would share, so they go in the same layer; docker/job makes new ones for each job.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates openssh-client openssh-server python3-venv \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && python3 -m venv /opt/venv \
    && useradd --create-home --password '*' gossip
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1

# Torch brings its own CUDA libraries, and the container runtime brings the driver. For a driver
# that is older than those, name a version of CUDA: DEVICE=cu126.
ARG DEVICE=cpu
COPY scripts/install-torch /tmp/
RUN GOSSIP_MPI_DEVICE="$DEVICE" /tmp/install-torch python

# The packaging files come first, so that a change to the code installs nothing again.
WORKDIR /app
COPY setup.cfg pyproject.toml ./
COPY gossip_mpi/__init__.py gossip_mpi/
RUN pip install --editable ".[mpich,test]" && chown -R gossip:gossip /app
COPY --chown=gossip:gossip . .

USER gossip
CMD ["gossip-mpi", "run", "-n", "4", "examples/train.py"]
