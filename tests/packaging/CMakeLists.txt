add_test(NAME include_table COMMAND ${CMAKE_COMMAND} -DHEADERS=${PROJECT_SOURCE_DIR}/include/qdelta
  -P ${CMAKE_CURRENT_SOURCE_DIR}/include_table.cmake)

# Another project could not link libraries that were built with sanitizers, or for another machine.
if(QDELTA_SANITIZE OR CMAKE_CROSSCOMPILING)
  return()
endif()

set(ways add_subdirectory fetch_content plain_compiler single_header implementation nvcc conan)
if(TARGET OpenMP::OpenMP_CXX)
  list(APPEND ways readme)
endif()
if(QDELTA_INSTALL)
  list(APPEND ways find_package)
  if(QDELTA_COMPILED_LIBRARY)
    list(APPEND ways compiled)
  endif()
  if(QDELTA_C_LIBRARY)
    list(APPEND ways c_library)
  endif()
endif()
foreach(way IN LISTS ways)
  add_test(NAME packaging_${way} COMMAND ${CMAKE_COMMAND} -DWAY=${way}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR} -DLIBDIR=${CMAKE_INSTALL_LIBDIR}
    -DCXX=${CMAKE_CXX_COMPILER} -DCC=${CMAKE_C_COMPILER} -DNM=${CMAKE_NM}
    -DEIGEN=${QDELTA_EIGEN_INCLUDE_DIR} -DXSIMD=${QDELTA_XSIMD_INCLUDE_DIR}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/consume.cmake)
  set_tests_properties(packaging_${way} PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped:")
endforeach()
