"""The tuned CPU path: SIMD kernels that Numba compiles for the machine they run on.

A row's result never depends on the other rows in its step, nor on the number of threads: each output is summed
by one vector lane in one order. That is why batching and chunking cannot change an answer.
"""
