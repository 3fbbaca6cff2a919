// Other papers' rules, each written as the one recurrence. They run in host memory.
#pragma once

#include "qdelta/rules/dplr.hpp"    // IWYU pragma: export
#include "qdelta/rules/mamba.hpp"   // IWYU pragma: export
#include "qdelta/rules/retnet.hpp"  // IWYU pragma: export
