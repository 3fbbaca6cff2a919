# The CPU kernels, compiled once for each instruction set and chosen at run time.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)")
  set(instruction_sets neon)
else()
  set(instruction_sets sse2 avx2 avx512)
  set(flags_sse2 -mno-sse3)
  set(flags_avx2 -mavx2 -mfma -mf16c -mno-avx512f)
  set(flags_avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512cd -mavx512bw -mavx512dq -mavx512vl)
endif()

add_library(qdelta_runtime STATIC runtime.cpp)
target_include_directories(qdelta_runtime PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(qdelta_runtime PUBLIC qdelta::qdelta)
set(targets qdelta_runtime)

foreach(name IN LISTS instruction_sets)
  add_library(qdelta_kernels_${name} OBJECT kernels.cpp)
  target_include_directories(qdelta_kernels_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(qdelta_kernels_${name} PRIVATE qdelta::qdelta)
  target_compile_definitions(qdelta_kernels_${name} PRIVATE QDELTA_KERNEL_TABLE=${name}_kernels)
  # Optimised in every build type, so that no inline function is left for these units to share.
  target_compile_options(qdelta_kernels_${name} PRIVATE -O2 ${flags_${name}})
  target_sources(qdelta_runtime PRIVATE $<TARGET_OBJECTS:qdelta_kernels_${name}>)
  list(APPEND targets qdelta_kernels_${name})
endforeach()

foreach(target IN LISTS targets)
  qdelta_set_warnings(${target})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endforeach()
set_target_properties(qdelta_runtime PROPERTIES QDELTA_INSTRUCTION_SETS "${instruction_sets}")
