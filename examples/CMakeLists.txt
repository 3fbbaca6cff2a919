# Each source file here is a program. An example that needs more has a folder of its own.
add_compile_options($<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O1>)  # for the build's sake
# They need only the headers. The two libraries spare each the time to compile them.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  qdelta_add_example(${name} LIBRARIES qdelta::compiled qdelta_checker)
endforeach()

qdelta_add_parts()
