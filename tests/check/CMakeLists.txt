qdelta_add_test(check
  SOURCES checker.cpp suspect.cpp tolerance.cpp diagnosis.cpp report.cpp gradients.cpp drive.cpp
    verify.cpp
  LIBRARIES qdelta_casefile qdelta_checker qdelta_runtime)
