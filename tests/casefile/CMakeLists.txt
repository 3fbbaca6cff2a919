qdelta_add_test(casefile
  SOURCES case.cpp format.cpp output.cpp
  LIBRARIES qdelta_casefile)
set_target_properties(test_casefile PROPERTIES UNITY_BUILD ON)
