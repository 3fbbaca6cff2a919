// The theory's trace, as arrays.
#include "call.hpp"
#include "gil.hpp"
#include "qdelta/theory.hpp"

namespace qdelta::python {
namespace {

nb::dict trace_arrays(const nb::tuple& fields) {
  const Call call(fields);
  Trace traced;
  {
    const WithoutGil released;
    traced = qdelta::trace(call.inputs, call.states);
  }
  nb::dict arrays;
  for (auto [name, field] : Trace::per_token()) arrays[name] = to_numpy(std::move(traced.*field));
  for (auto [name, field] : Trace::per_head()) arrays[name] = to_numpy(std::move(traced.*field));
  return arrays;
}

const Binding kTrace([](nb::module_& module) { module.def("trace", trace_arrays); });

}  // namespace
}  // namespace qdelta::python
