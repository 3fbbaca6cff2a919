if(NOT TARGET qdelta_cli OR CMAKE_CROSSCOMPILING)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
qdelta_add_test(cli SOURCES ${sources} LIBRARIES qdelta_casefile qdelta_reference qdelta::json)
target_compile_definitions(test_cli PRIVATE
  QDELTA_PROGRAM="$<TARGET_FILE:qdelta_cli>" QDELTA_VERSION_STRING="${PROJECT_VERSION}"
  QDELTA_STORED_CASES="${CMAKE_CURRENT_SOURCE_DIR}/stored")
add_dependencies(test_cli qdelta_cli)

add_test(NAME extra_cases COMMAND test_cli [extra])
set_tests_properties(extra_cases PROPERTIES SKIP_RETURN_CODE 77)

qdelta_add_python_test(real_files real_files.py $<TARGET_FILE:qdelta_cli>)
