// What a state remembers: the contribution of each write, and interventions on a run.
#pragma once

#include "qdelta/memory/geometry.hpp"   // IWYU pragma: export
#include "qdelta/memory/intervene.hpp"  // IWYU pragma: export
#include "qdelta/memory/weights.hpp"    // IWYU pragma: export
