# libFuzzer targets. As tests they run for a few seconds; docs/how-to/building.md has the long form.
if(NOT QDELTA_FUZZ)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES Clang OR NOT QDELTA_SANITIZE MATCHES address)
  message(FATAL_ERROR "QDELTA_FUZZ needs clang, and QDELTA_SANITIZE=address,undefined")
endif()

function(qdelta_add_fuzzer name fuzzed library)
  target_compile_options(${fuzzed} PRIVATE -fsanitize=fuzzer-no-link)
  qdelta_add_program(fuzz_${name} SOURCES ${name}.cpp LIBRARIES ${library})
  target_include_directories(fuzz_${name} PRIVATE ..)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  add_test(NAME fuzz_${name}
    COMMAND fuzz_${name} -max_total_time=10 -seed=1 -len_control=0 -max_len=1024 -timeout=10
      -malloc_limit_mb=256)
endfunction()

qdelta_add_fuzzer(casefile qdelta_casefile qdelta_casefile)
if(TARGET qdelta::c)
  qdelta_add_fuzzer(c_calls qdelta_c_objects qdelta::c_static)
endif()
