# The compiled parts. A project that only wants the headers builds none of them.
if(QDELTA_COMPILED_LIBRARY)
  add_subdirectory(runtime)
else()
  add_subdirectory(runtime EXCLUDE_FROM_ALL)
endif()
if(NOT (QDELTA_TOOLS OR QDELTA_C_LIBRARY OR QDELTA_PYTHON OR QDELTA_TESTS OR QDELTA_EXAMPLES
        OR QDELTA_BENCHMARKS))
  return()
endif()

qdelta_add_part(reference ALWAYS)
qdelta_add_part(checker ALWAYS)
qdelta_add_part(cuda IF QDELTA_CUDA ALWAYS)
if(QDELTA_TOOLS OR QDELTA_TESTS)
  qdelta_add_part(casefile ALWAYS)
endif()
qdelta_add_part(cli IF QDELTA_TOOLS)
qdelta_add_part(c IF QDELTA_C_LIBRARY)
