# Each source file here is a program. An example that needs more has a folder of its own.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  qdelta_add_example(${name})
endforeach()

qdelta_add_parts()
