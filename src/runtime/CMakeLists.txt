# qdelta::compiled: the CPU kernels, compiled once for each instruction set and chosen at run time.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)")
  set(instruction_sets neon)
else()
  set(instruction_sets sse2 avx2 avx512)
  list(FIND instruction_sets "${QDELTA_MAX_ISA}" widest)
  if(widest EQUAL -1)
    message(FATAL_ERROR "QDELTA_MAX_ISA: expected sse2, avx2 or avx512, got '${QDELTA_MAX_ISA}'")
  endif()
  math(EXPR count "${widest} + 1")
  list(SUBLIST instruction_sets 0 ${count} instruction_sets)
  set(flags_sse2 -mno-sse3)
  set(flags_avx2 -mavx2 -mfma -mf16c -mno-avx512f)
  set(flags_avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512cd -mavx512bw -mavx512dq -mavx512vl)
endif()

add_library(qdelta_runtime STATIC compiled.cpp runtime.cpp)
add_library(qdelta::compiled ALIAS qdelta_runtime)
target_include_directories(qdelta_runtime PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
target_compile_definitions(qdelta_runtime PUBLIC QDELTA_COMPILED)
target_link_libraries(qdelta_runtime PUBLIC qdelta::qdelta)
set(targets qdelta_runtime)

foreach(name IN LISTS instruction_sets)
  add_library(qdelta_kernels_${name} OBJECT kernels.cpp)
  target_include_directories(qdelta_kernels_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(qdelta_kernels_${name} PRIVATE qdelta::qdelta)
  target_compile_definitions(qdelta_kernels_${name} PRIVATE QDELTA_KERNEL_TABLE=${name}_kernels)
  # Optimised in every build type, so that no inline function is left for these units to share.
  target_compile_options(qdelta_kernels_${name} PRIVATE -O2 ${flags_${name}})
  if(QDELTA_SANITIZE MATCHES undefined AND name MATCHES avx)
    # These checks are slow to compile, and the SSE2 unit has them on the same source.
    target_compile_options(qdelta_kernels_${name} PRIVATE
      -fno-sanitize=alignment,null,object-size,pointer-overflow)
  endif()
  target_sources(qdelta_runtime PRIVATE $<TARGET_OBJECTS:qdelta_kernels_${name}>)
  string(TOUPPER QDELTA_WITH_${name} present)
  target_compile_definitions(qdelta_runtime PRIVATE ${present})
  list(APPEND targets qdelta_kernels_${name})
endforeach()

foreach(target IN LISTS targets)
  qdelta_set_warnings(${target})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endforeach()
set_target_properties(qdelta_runtime PROPERTIES QDELTA_INSTRUCTION_SETS "${instruction_sets}"
  UNITY_BUILD ON EXPORT_NAME compiled OUTPUT_NAME qdelta_compiled
  ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(QDELTA_INSTALL AND QDELTA_COMPILED_LIBRARY)
  install(TARGETS qdelta_runtime EXPORT qdelta)
endif()
