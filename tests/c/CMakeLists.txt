if(NOT TARGET qdelta::c)
  return()
endif()

qdelta_add_test(c SOURCES calls.cpp host.cpp layout.c LIBRARIES qdelta::c qdelta_runtime)
set_target_properties(test_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
set_source_files_properties(layout.c PROPERTIES COMPILE_OPTIONS -pedantic-errors)
target_compile_definitions(test_c PRIVATE QDELTA_VERSION_STRING="${PROJECT_VERSION}")

if(NOT APPLE)
  add_test(NAME c_exports COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOPENMP=${QDELTA_OPENMP}
    -DLIBRARY=$<TARGET_FILE:qdelta_c> -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)
endif()
