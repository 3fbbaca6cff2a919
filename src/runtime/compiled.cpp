// What the headers leave to the library when QDELTA_COMPILED is defined.
#include "qdelta/cpu/compiled_members.hpp"
#include "runtime/runtime.hpp"

namespace qdelta::detail {

CompiledCpu::CompiledCpu(const CpuOptions& options) : CompiledCpu(runtime::cpu(options)) {}

}  // namespace qdelta::detail
