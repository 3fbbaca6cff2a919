qdelta_add_part(cpu ALWAYS)
