qdelta_add_test(cpu
  SOURCES backends.cpp executor.cpp memory.cpp reference.cpp threads.cpp
  LIBRARIES qdelta_properties qdelta_gradient_properties qdelta_runtime)
target_compile_options(test_cpu PRIVATE -O1)

get_target_property(instruction_sets qdelta_runtime QDELTA_INSTRUCTION_SETS)
list(REMOVE_ITEM instruction_sets neon)  # it has no rival in its program
foreach(name IN LISTS instruction_sets)
  add_test(NAME private_symbols_${name} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DNAME=${name}
    -DOBJECT=$<TARGET_OBJECTS:qdelta_kernels_${name}>
    -P ${CMAKE_CURRENT_SOURCE_DIR}/private_symbols.cmake)
endforeach()
