"""CPU kernels, generated as LLVM vector code for the host."""
