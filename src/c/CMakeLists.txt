# libqdelta, shared (qdelta::c) and static (qdelta::c_static). Each holds the kernels too.
set(backends qdelta_runtime qdelta_reference)
if(QDELTA_CUDA)
  list(APPEND backends qdelta_cuda)
endif()

add_library(qdelta_c_objects OBJECT convert.cpp qdelta.cpp)
target_link_libraries(qdelta_c_objects PRIVATE ${backends})
target_compile_definitions(qdelta_c_objects PRIVATE QDELTA_VERSION_STRING="${PROJECT_VERSION}")
set_target_properties(qdelta_c_objects PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
qdelta_set_warnings(qdelta_c_objects)

add_library(qdelta_c SHARED $<TARGET_OBJECTS:qdelta_c_objects>)
target_link_libraries(qdelta_c PRIVATE ${backends})
set_target_properties(qdelta_c PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
if(NOT APPLE)
  target_link_options(qdelta_c PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endif()

get_target_property(instruction_sets qdelta_runtime QDELTA_INSTRUCTION_SETS)
list(TRANSFORM instruction_sets PREPEND qdelta_kernels_ OUTPUT_VARIABLE kernels)
add_library(qdelta_c_static STATIC)
foreach(part qdelta_c_objects ${backends} ${kernels})
  target_sources(qdelta_c_static PRIVATE $<TARGET_OBJECTS:${part}>)
endforeach()
add_dependencies(qdelta_c_static ${backends})

# What a C compiler does not link by itself, as flags that need no CMake package.
set(runtime_flags "")
if(NOT QDELTA_OPENMP)
  set(OpenMP_CXX_LIB_NAMES "")  # which the cache may hold from an earlier configuration
endif()
foreach(name IN LISTS OpenMP_CXX_LIB_NAMES)
  cmake_path(GET OpenMP_${name}_LIBRARY PARENT_PATH folder)
  if(folder AND NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
    list(APPEND runtime_flags -L${folder})
  endif()
  list(APPEND runtime_flags -l${name})
endforeach()
if(QDELTA_CUDA)
  list(APPEND runtime_flags -L${CUDAToolkit_LIBRARY_DIR} -lcudart_static -ldl -lrt -lpthread)
endif()
if("c++" IN_LIST CMAKE_CXX_IMPLICIT_LINK_LIBRARIES)
  list(APPEND runtime_flags -lc++ -lm)
else()
  list(APPEND runtime_flags -lstdc++ -lm)
endif()
target_link_libraries(qdelta_c_static INTERFACE ${runtime_flags})

foreach(name c c_static)
  add_library(qdelta::${name} ALIAS qdelta_${name})
  target_include_directories(qdelta_${name} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(qdelta_${name} PROPERTIES
    OUTPUT_NAME qdelta EXPORT_NAME ${name} LINKER_LANGUAGE CXX
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
    ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endforeach()

if(QDELTA_INSTALL)
  # Paths are relative to the .pc file, so that the installed tree can be moved.
  file(RELATIVE_PATH includedir_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
    ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  list(JOIN runtime_flags " " private_libraries)
  configure_file(qdelta.pc.in qdelta.pc @ONLY)
  install(TARGETS qdelta_c qdelta_c_static EXPORT qdelta)
  install(FILES ${PROJECT_SOURCE_DIR}/include/qdelta.h TYPE INCLUDE)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/qdelta.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
