qdelta_add_test(rules SOURCES rules.cpp LIBRARIES qdelta_runtime)
