# The shared library exports these functions, and nothing else. Add to the list, and take nothing away.
set(promised backward create_cpu create_cuda create_reference destroy explain explain_backward
  forward instruction_set last_error status_name threads version)
list(TRANSFORM promised PREPEND qdelta_)

execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY}
  OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [B-Za-z] [^@\n]+" exported "${table}")
list(TRANSFORM exported REPLACE "^ . " "")
list(SORT exported)
if(NOT exported STREQUAL promised)
  message(FATAL_ERROR "libqdelta exports ${exported}, and should export ${promised}")
endif()

if(NOT OPENMP)
  execute_process(COMMAND ${NM} --dynamic --undefined-only ${LIBRARY}
    OUTPUT_VARIABLE imported COMMAND_ERROR_IS_FATAL ANY)
  if(imported MATCHES " U (omp_|GOMP_|__kmpc_)[a-z_]*")
    message(FATAL_ERROR "libqdelta was built without OpenMP, and still needs${CMAKE_MATCH_0}")
  endif()
endif()
