"""CUDA and NPU devices, served on the CPU.

Every tensor is really a CPU tensor, so a program gives the bits of its CPU copy. Two stories are
told about it. The program and its libraries are told of a device: `callers` decides who that is.
Torch's own code is told the truth, so it takes its CPU paths and never looks for a driver. Names
of devices are turned into the CPU wherever they cross from the one to the other: in operators by
`mode`, and in torch's classes by `borders`.

Where a tensor would be is a mark on its storage (`places`), which operators pass on. A tensor that
torch makes out of our sight has none, and passes every check: a false alarm would stop a correct
program, which is worse than a miss.

A PrivateUse1 backend would see more, but cannot be called "cuda", lacks autocast, and needs a
Python wrapper around every tensor.
"""
