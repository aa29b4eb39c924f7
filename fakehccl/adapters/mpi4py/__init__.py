"""A stand-in for `mpi4py.MPI` on emulated ranks. The rest of mpi4py is the real package.

Everything that is local in MPI is done here, in the rank: arguments, datatypes, groups, topologies
and attributes. What involves other ranks becomes plain bytes and a type signature, and goes to the
service in `fakehccl.runtime.mpi`. Public classes keep mpi4py's names, and its manual applies.

    module       the namespace that programs import
    rebinding    for programs that imported the real one before their ranks began
    forwarding   for the real objects that such programs still hold
    patching     replacing methods of the real classes
    session      one rank's state, and its requests to the service
    settings     mpi4py.rc and its environment variables
    preload      what is done once before ranks are forked
    requests     Status, Request and the Wait and Test families
    data/        buffers, datatypes, ops and pickling
    comms/       communicators
"""
