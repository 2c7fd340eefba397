"""torch as a `Library`: CUDA with Triton's kernel; ROCm and MPS without; and the CPU, for `:f32`."""
