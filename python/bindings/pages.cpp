// Huge pages for large results. NumPy asks for them by itself, and torch does not.
#include <sys/mman.h>
#include <unistd.h>

#include "arrays.hpp"
#include "qdelta/core/overlap.hpp"

namespace qdelta::python {
namespace {

/// Touching a new tensor in pages of 4 KiB takes a fifth as long as computing it. Only a hint.
void prefer_huge_pages([[maybe_unused]] nb::handle tensor) {
#ifdef MADV_HUGEPAGE
  Arrays arrays;
  const View view = arrays.read("tensor", tensor);
  if (view.device != Device::cpu) return;
  const detail::ByteRange range = detail::byte_range(view);
  const Index first = detail::round_up(range.first, sysconf(_SC_PAGESIZE));
  const Index length = detail::max_of(range.first + range.length - first, 0);
  madvise(reinterpret_cast<void*>(first), static_cast<std::size_t>(length), MADV_HUGEPAGE);
#endif
}

const Binding kPages([](nb::module_& module) {
  module.def("prefer_huge_pages", prefer_huge_pages);
});

}  // namespace
}  // namespace qdelta::python
