find_package(Catch2 REQUIRED)

add_library(qdelta_test_support STATIC support/main.cpp)
target_include_directories(qdelta_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(qdelta_test_support PUBLIC Catch2::Catch2)
target_compile_definitions(qdelta_test_support PUBLIC QDELTA_CATCH_VERSION=${Catch2_VERSION_MAJOR})
# Catch2 2 is compiled here, and optimising it would take longer than all the tests run.
target_compile_options(qdelta_test_support PRIVATE -O0 -g0)
qdelta_set_warnings(qdelta_test_support)

qdelta_add_parts()
