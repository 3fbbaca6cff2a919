# What to build. As part of another project, or of a Python wheel, that is only what is asked for.
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(standalone ON)
else()
  set(standalone OFF)
endif()

option(QDELTA_TOOLS "Build the qdelta program" ${standalone})
option(QDELTA_C_LIBRARY "Build libqdelta, the C library" ${standalone})
option(QDELTA_COMPILED_LIBRARY "Build qdelta::compiled even if nothing links it" ${QDELTA_C_LIBRARY})
option(QDELTA_TESTS "Build the tests" ${standalone})
option(QDELTA_EXAMPLES "Build the examples" ${standalone})
option(QDELTA_INSTALL "Add install rules" ${standalone})
option(QDELTA_BENCHMARKS "Build the benchmarks" OFF)
option(QDELTA_PYTHON "Build the Python extension" ${SKBUILD})
option(QDELTA_CUDA "Build the CUDA backend into the compiled parts" OFF)
option(QDELTA_OPENMP "Use OpenMP if the compiler has it" ON)
option(QDELTA_BUNDLE_OPENMP "Put GNU's OpenMP runtime into the Python wheel" OFF)
option(QDELTA_FETCH "Download missing libraries into the build folder" ON)
option(QDELTA_WERROR "Treat warnings in our own code as errors" OFF)
option(QDELTA_FUZZ "Build the libFuzzer targets" OFF)
set(QDELTA_SANITIZE "" CACHE STRING "Sanitizers for our own code, such as address,undefined")
set(QDELTA_MAX_ISA avx512 CACHE STRING
  "On x86-64, the widest kernels that the compiled parts hold: sse2, avx2 or avx512")
set(QDELTA_ONLY "" CACHE STRING
  "Configure only the folders with these names, such as core;cli;examples. Empty means all")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Debug, Release, RelWithDebInfo or None" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()

# These hold for this folder and those below it, not for a project that includes us.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
if(QDELTA_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${QDELTA_SANITIZE};-fno-sanitize-recover=all>")
  set(ignored ${CMAKE_CURRENT_LIST_DIR}/sanitizer-ignore.txt)
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,Clang>:-fsanitize-ignorelist=${ignored}>)
  add_link_options(-fsanitize=${QDELTA_SANITIZE})
  if(QDELTA_SANITIZE STREQUAL thread AND CMAKE_CXX_COMPILER_ID MATCHES Clang)
    # Linking as C leaves out the sanitizer's operator new, which would clash with the one that a
    # test defines. It still sees malloc.
    add_link_options(--driver-mode=gcc)
    link_libraries(stdc++ m)
  endif()
endif()
