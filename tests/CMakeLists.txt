qdelta_require_package(Catch2 Catch2::Catch2)
set(catch_version $<IF:$<STREQUAL:$<TARGET_PROPERTY:Catch2::Catch2,TYPE>,INTERFACE_LIBRARY>,2,3>)

add_library(qdelta_test_support STATIC support/main.cpp)
target_include_directories(qdelta_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(qdelta_test_support PUBLIC Catch2::Catch2)
target_compile_definitions(qdelta_test_support PUBLIC QDELTA_CATCH_VERSION=${catch_version})
# Catch2 2 is compiled here, and optimising it would take longer than all the tests run.
target_compile_options(qdelta_test_support PRIVATE -O0 -g0)
qdelta_set_warnings(qdelta_test_support)

qdelta_add_parts()
