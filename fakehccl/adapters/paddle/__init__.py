"""PaddlePaddle on process ranks and on MPI. Importing this package does not import paddle."""
