# Installs the headers and the CMake package. The compiled parts add their own rules.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/qdelta)
install(DIRECTORY include/qdelta TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(TARGETS qdelta EXPORT qdelta)
install(EXPORT qdelta NAMESPACE qdelta:: FILE targets.cmake DESTINATION ${package_folder})

# Libraries that had to be fetched go along, in a folder where they hide no other copy.
set(fetched_folder ${CMAKE_INSTALL_INCLUDEDIR}/qdelta-dependencies)
foreach(folder ${QDELTA_EIGEN_INCLUDE_DIR}/Eigen ${QDELTA_XSIMD_INCLUDE_DIR}/xsimd)
  string(FIND ${folder} ${PROJECT_BINARY_DIR}/_deps/ position)
  if(position EQUAL 0)
    install(DIRECTORY ${folder} DESTINATION ${fetched_folder})
  endif()
endforeach()

set(compiled_with_openmp 0)
if(QDELTA_OPENMP AND OpenMP_CXX_FOUND)
  set(compiled_with_openmp 1)
endif()
configure_package_config_file(cmake/qdelta-config.cmake.in qdelta-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS fetched_folder)
write_basic_package_version_file(qdelta-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES
  cmake/headers.cmake
  ${PROJECT_BINARY_DIR}/qdelta-config.cmake
  ${PROJECT_BINARY_DIR}/qdelta-config-version.cmake
  DESTINATION ${package_folder})
