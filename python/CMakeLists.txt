# The extension module qdelta._native, from every source in bindings/.
find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
qdelta_require(dlpack)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(qdelta_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(qdelta_python PRIVATE
  qdelta::qdelta qdelta::dlpack qdelta_checker qdelta_runtime $<TARGET_NAME_IF_EXISTS:qdelta_cuda>)
qdelta_set_warnings(qdelta_python)
set_target_properties(qdelta_python PROPERTIES OUTPUT_NAME _native
  UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

# Eigen takes most of the time to compile, so the files that need it make one unit. The kernels
# are in qdelta_runtime, and nothing here gains from -O3.
set_source_files_properties(
  bindings/check.cpp bindings/memory.cpp bindings/reference.cpp bindings/trace.cpp
  PROPERTIES UNITY_GROUP eigen)
target_compile_options(qdelta_python PRIVATE $<$<CONFIG:Release>:-O2>)

if(SKBUILD)
  install(TARGETS qdelta_python LIBRARY DESTINATION qdelta COMPONENT python)
  if(QDELTA_BUNDLE_OPENMP AND "gomp" IN_LIST OpenMP_CXX_LIB_NAMES)
    # auditwheel would give it a new name. Under its own, the loader shares one copy with torch,
    # and so one pool of threads.
    file(REAL_PATH ${OpenMP_gomp_LIBRARY} gomp)
    install(FILES ${gomp} DESTINATION qdelta RENAME libgomp.so.1 COMPONENT python)
    set_target_properties(qdelta_python PROPERTIES INSTALL_RPATH $ORIGIN)
  endif()
  return()
endif()

# With <build>/python on PYTHONPATH, the package imports from links to the sources.
set(package ${CMAKE_CURRENT_BINARY_DIR}/qdelta)
set_target_properties(qdelta_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS qdelta/*)
list(FILTER entries EXCLUDE REGEX "__pycache__$")
foreach(entry IN LISTS entries)
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()
