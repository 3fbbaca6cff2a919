qdelta_add_test(core SOURCES views.cpp validation.cpp)
target_compile_options(test_core PRIVATE -O0)
