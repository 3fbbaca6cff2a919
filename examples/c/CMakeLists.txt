if(TARGET qdelta::c)
  qdelta_add_example(c_prefill_then_decode SOURCES prefill_then_decode.c LIBRARIES qdelta::c)
  set_target_properties(example_c_prefill_then_decode PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
endif()
