# Fails if one instruction set's object defines code that another object could define as well.
# The linker would keep one copy, and an AVX-512 copy kills a processor that has only AVX2.
execute_process(COMMAND ${NM} --defined-only --extern-only --demangle ${OBJECT}
  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE "[][;]" "" listing "${listing}")
string(REGEX MATCHALL "[0-9a-f]+ [TW] [^\n]*" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "${OBJECT} defines no kernels")
endif()
foreach(function IN LISTS functions)
  string(TOLOWER "${function}" lower)
  if(NOT lower MATCHES "${NAME}|__clang_call_terminate")
    message(SEND_ERROR "Not private to ${NAME}: ${function}")
  endif()
endforeach()
