qdelta_add_test(memory
  SOURCES contributions.cpp geometry.cpp interventions.cpp LIBRARIES qdelta_reference)
# One unit, so that Eigen is compiled once.
set_target_properties(test_memory PROPERTIES UNITY_BUILD ON)
