"""Enough to train with the kernels: a tape, three optimisers and a pipeline."""

from collectives.training.optimizers import SGD, Lamb, LazyAdam
from collectives.training.pipeline import Boundary, Pipeline
from collectives.training.tape import Tape

__all__ = ["SGD", "Boundary", "Lamb", "LazyAdam", "Pipeline", "Tape"]
