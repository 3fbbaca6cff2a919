# How the project's own folders and targets are set up.

# qdelta_add_part(FOLDER [IF option] [ALWAYS])
# Adds a folder that has a CMakeLists.txt, unless QDELTA_ONLY leaves it out and it is not ALWAYS.
function(qdelta_add_part folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg ALWAYS IF "")
  if(arg_IF AND NOT ${arg_IF})
    return()
  endif()
  if(QDELTA_ONLY AND NOT arg_ALWAYS AND NOT folder IN_LIST QDELTA_ONLY)
    return()
  endif()
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endfunction()

# Adds every folder below the current one in that way.
function(qdelta_add_parts)
  file(GLOB lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    qdelta_add_part(${folder} ${ARGN})
  endforeach()
endfunction()

function(qdelta_set_warnings target)
  set(flags -Wall -Wextra $<$<BOOL:${QDELTA_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
endfunction()

# qdelta_add_program(TARGET SOURCES ... [LIBRARIES ...])
function(qdelta_add_program target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${target} ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE qdelta::qdelta ${arg_LIBRARIES})
  qdelta_set_warnings(${target})
endfunction()

# qdelta_add_test(NAME SOURCES ... [LIBRARIES ...])
# The Catch2 program test_NAME, which CTest knows as NAME.
function(qdelta_add_test name)
  qdelta_add_program(test_${name} ${ARGN})
  target_link_libraries(test_${name} PRIVATE qdelta_test_support)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# qdelta_add_example(NAME [SOURCES ...] [LIBRARIES ...] [ARGUMENTS ...])
# The program build/examples/NAME, from NAME.cpp by default. As a test, it has to exit with 0.
function(qdelta_add_example name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;ARGUMENTS")
  if(NOT arg_SOURCES)
    set(arg_SOURCES ${name}.cpp)
  endif()
  qdelta_add_program(example_${name} SOURCES ${arg_SOURCES} LIBRARIES ${arg_LIBRARIES})
  set_target_properties(example_${name} PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
  add_test(NAME example_${name} COMMAND example_${name} ${arg_ARGUMENTS})
  set_tests_properties(example_${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# qdelta_add_python_test(NAME SCRIPT [arguments]), for a script that exits with 77 to be skipped.
# A Python that was built without sanitizers cannot load our libraries that were built with them.
function(qdelta_add_python_test name script)
  find_program(QDELTA_TEST_PYTHON NAMES $ENV{PYTHON} python3 DOC "The Python that runs tests")
  if(QDELTA_TEST_PYTHON AND NOT QDELTA_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
    add_test(NAME ${name}
      COMMAND ${QDELTA_TEST_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endfunction()
