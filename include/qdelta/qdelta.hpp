// The CPU library in one include: `forward`, `backward`, and the executors `Cpu` and `Reference`.
#pragma once

#include "qdelta/core/backward.hpp"
#include "qdelta/core/explain.hpp"
#include "qdelta/core/forward.hpp"
#include "qdelta/core/workspace.hpp"
#include "qdelta/cpu/cpu.hpp"
#include "qdelta/reference/executor.hpp"
