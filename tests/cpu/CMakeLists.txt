qdelta_add_test(cpu
  SOURCES backends.cpp executor.cpp host.cpp idle_threads.cpp matrix_unit.cpp memory.cpp pools.cpp
    reference.cpp threads.cpp
  LIBRARIES qdelta_properties qdelta_gradient_properties qdelta_runtime)
target_compile_options(test_cpu PRIVATE -O1)

# Neither ThreadSanitizer nor QEMU lets the child of a threaded process start threads.
if(NOT QDELTA_SANITIZE MATCHES thread AND NOT CMAKE_CROSSCOMPILING)
  target_sources(test_cpu PRIVATE fork.cpp)
  if(TARGET qdelta::c AND OpenMP_CXX_FOUND)
    qdelta_add_program(load_after_fork SOURCES load_after_fork.cpp LIBRARIES ${CMAKE_DL_LIBS})
    target_compile_options(load_after_fork PRIVATE -Wno-missing-field-initializers)
    add_test(NAME load_after_fork COMMAND load_after_fork $<TARGET_FILE:qdelta_c>)
  endif()
endif()

get_target_property(instruction_sets qdelta_runtime QDELTA_INSTRUCTION_SETS)
if(avx512 IN_LIST instruction_sets)
  add_library(bf16_in_registers OBJECT bf16_in_registers.cpp)
  target_include_directories(bf16_in_registers PRIVATE ..)
  target_link_libraries(bf16_in_registers PRIVATE qdelta::qdelta)
  target_compile_options(bf16_in_registers PRIVATE
    $<TARGET_PROPERTY:qdelta_kernels_avx512,COMPILE_OPTIONS>)
  target_link_libraries(test_cpu PRIVATE bf16_in_registers)
  target_compile_definitions(test_cpu PRIVATE QDELTA_WITH_AVX512)
  add_test(NAME private_symbols_bf16 COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAME=avx512
    -DOBJECT=$<TARGET_OBJECTS:bf16_in_registers> -P ${CMAKE_CURRENT_SOURCE_DIR}/private_symbols.cmake)
endif()
list(REMOVE_ITEM instruction_sets neon)  # it has no rival in its program
foreach(name IN LISTS instruction_sets)
  add_test(NAME private_symbols_${name} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAME=${name}
    -DOBJECT=$<TARGET_OBJECTS:qdelta_kernels_${name}>
    -P ${CMAKE_CURRENT_SOURCE_DIR}/private_symbols.cmake)
endforeach()
