cmake_minimum_required(VERSION 3.21)

file(READ include/qdelta/core/config.hpp config)
string(REGEX MATCH "MAJOR ([0-9]+).*MINOR ([0-9]+).*PATCH ([0-9]+)" _ "${config}")
project(qdelta
  VERSION ${CMAKE_MATCH_1}.${CMAKE_MATCH_2}.${CMAKE_MATCH_3}
  DESCRIPTION "Linear attention, DeltaNet, Gated DeltaNet and Q-Delta"
  LANGUAGES CXX)

include(GNUInstallDirs)
include(cmake/options.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

add_library(qdelta INTERFACE)
add_library(qdelta::qdelta ALIAS qdelta)
target_compile_features(qdelta INTERFACE cxx_std_20)
target_include_directories(qdelta INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
qdelta_require(eigen xsimd)
target_link_libraries(qdelta INTERFACE qdelta::eigen qdelta::xsimd)
if(QDELTA_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(qdelta INTERFACE $<BUILD_INTERFACE:OpenMP::OpenMP_CXX>)
  else()
    message(STATUS "qdelta: no OpenMP, so calls will run on one thread")
  endif()
endif()

if(QDELTA_CUDA)
  include(cmake/cuda.cmake)
endif()
if(QDELTA_C_LIBRARY AND (QDELTA_TESTS OR QDELTA_EXAMPLES))
  enable_language(C)
endif()
if(QDELTA_TESTS)
  enable_testing()
endif()

add_subdirectory(src)
qdelta_add_part(python IF QDELTA_PYTHON)
qdelta_add_part(tests IF QDELTA_TESTS ALWAYS)
qdelta_add_part(examples IF QDELTA_EXAMPLES)
qdelta_add_part(bench IF QDELTA_BENCHMARKS)
if(PROJECT_IS_TOP_LEVEL)
  add_custom_target(single_header VERBATIM COMMAND ${CMAKE_COMMAND}
    -DOUTPUT=${PROJECT_BINARY_DIR}/single/qdelta.hpp -P ${PROJECT_SOURCE_DIR}/cmake/single_header.cmake)
endif()
if(QDELTA_INSTALL)
  include(cmake/install.cmake)
endif()
