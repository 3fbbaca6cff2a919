qdelta_add_test(casefile SOURCES case.cpp format.cpp output.cpp LIBRARIES qdelta_casefile)
target_compile_options(test_casefile PRIVATE -O0)
