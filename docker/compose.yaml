# Two nodes of two ranks each. From the top of the checkout:
#   docker compose -f docker/compose.yaml run --build --rm head
#   docker compose -f docker/compose.yaml down --volumes

name: fakehccl

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  shm_size: 1gb
  volumes:
    - keys:/home/mpi/.ssh

services:
  head:
    <<: *node
    hostname: head
    command: >-
      fakehccl run -n 4 --backend mpi --hostfile docker/hosts --timeout 300
      examples/tensor_parallel_mlp.py
    depends_on:
      worker:
        condition: service_healthy

  worker:
    <<: *node
    hostname: worker
    command: docker/worker.sh
    healthcheck:
      test: ssh worker true
      interval: 2s
      retries: 30

volumes:
  keys:
