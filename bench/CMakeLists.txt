qdelta_add_part(cpu ALWAYS)
qdelta_add_part(cuda IF QDELTA_CUDA ALWAYS)
