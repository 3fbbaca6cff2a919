qdelta_require_package(Catch2 Catch2::Catch2)
set(catch_version $<IF:$<STREQUAL:$<TARGET_PROPERTY:Catch2::Catch2,TYPE>,INTERFACE_LIBRARY>,2,3>)

add_library(qdelta_test_support STATIC support/main.cpp)
target_include_directories(qdelta_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(qdelta_test_support PUBLIC Catch2::Catch2)
string(COMPARE NOTEQUAL "${QDELTA_SANITIZE}" "" sanitized)
target_compile_definitions(qdelta_test_support PUBLIC QDELTA_CATCH_VERSION=${catch_version}
  QDELTA_SANITIZED=${sanitized})
# Catch2 2 is compiled here, and optimising it would take longer than all the tests run.
target_compile_options(qdelta_test_support PRIVATE -O0 -g0)
qdelta_set_warnings(qdelta_test_support)

# Compiling the tests takes far longer than running them. A build of only some folders is someone
# editing them, who gains from separate units.
add_compile_options($<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O1>)
if(NOT QDELTA_ONLY AND NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

include(${PROJECT_SOURCE_DIR}/cmake/docs_blocks.cmake)
qdelta_add_parts()
