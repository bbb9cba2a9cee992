"""The ops on CUDA, in Triton. Nothing here is imported until an op first meets a CUDA tensor."""
