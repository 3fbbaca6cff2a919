// The theory of Q-Delta on your own tensors, and the paper's chunk form.
#pragma once

#include "qdelta/reference/paper.hpp"  // IWYU pragma: export
#include "qdelta/theory/bounds.hpp"    // IWYU pragma: export
#include "qdelta/theory/summary.hpp"   // IWYU pragma: export
#include "qdelta/theory/tracer.hpp"    // IWYU pragma: export
