// The fast path alone: `forward`, `backward` and the executor `Cpu`. It does not need Eigen.
#pragma once

#include "qdelta/core/backward.hpp"
#include "qdelta/core/explain.hpp"
#include "qdelta/core/forward.hpp"
#include "qdelta/core/workspace.hpp"
#include "qdelta/cpu/cpu.hpp"

#ifdef QDELTA_IMPLEMENTATION
#include "qdelta/cpu/implementation.hpp"
#endif
