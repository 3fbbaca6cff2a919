// The CPU library in one include: `forward`, `backward`, and the executors `Cpu` and `Reference`.
#pragma once

#include "qdelta/cpu.hpp"
#include "qdelta/reference/executor.hpp"
