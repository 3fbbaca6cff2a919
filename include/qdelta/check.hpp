// Checks other kernels against the recurrence: recorded results, or anything that can be called.
// It is slow to compile, so include it in one translation unit. check/kernel.hpp has the types.
#pragma once

#include "qdelta/check/distance.hpp"  // IWYU pragma: export
#include "qdelta/check/drive.hpp"     // IWYU pragma: export
#include "qdelta/check/generate.hpp"  // IWYU pragma: export
#include "qdelta/check/judge.hpp"     // IWYU pragma: export
#include "qdelta/check/save.hpp"      // IWYU pragma: export
#include "qdelta/check/stages.hpp"    // IWYU pragma: export
#include "qdelta/check/verify.hpp"    // IWYU pragma: export
