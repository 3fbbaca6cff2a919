qdelta_add_test(theory SOURCES bounds.cpp chunk_form.cpp identities.cpp
  LIBRARIES qdelta::compiled)
