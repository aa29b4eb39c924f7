# fakehccl on Open MPI, as a user other than root. From the top of the checkout:
#   docker build -f docker/Dockerfile -t fakehccl .
#   docker run --rm --shm-size 1g fakehccl                            # the tests
#   docker run --rm --shm-size 1g fakehccl python examples/demo.py

# Any Debian or Ubuntu whose python3 is 3.11 or newer.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates git openmpi-bin openssh-client openssh-server python3-venv \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*

COPY docker/ssh_config /etc/ssh/ssh_config.d/cluster.conf
RUN useradd --create-home mpi && install -d -o mpi -g mpi -m 700 /home/mpi/.ssh /home/mpi/fakehccl
USER mpi
WORKDIR /home/mpi/fakehccl
ENV PATH=/home/mpi/venv/bin:$PATH
# Open MPI's quickest copy between processes needs ptrace rights, which containers withhold.
ENV OMPI_MCA_btl_vader_single_copy_mechanism=none

# The dependencies come first, so that a change to the source does not install them again.
COPY --chown=mpi:mpi pyproject.toml LICENSE ./
RUN python3 -m venv /home/mpi/venv \
    && mkdir collectives fakehccl && touch README.md collectives/__init__.py fakehccl/__init__.py \
    && pip install --no-cache-dir --editable ".[mpi,plot,test]"
COPY --chown=mpi:mpi . .

CMD ["pytest", "-m", "not torch and not mindspore and not paddle and not several_hosts and not mpi4py_suite"]
