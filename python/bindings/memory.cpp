// memory::Head, for qdelta.memory.
#include "call.hpp"
#include "qdelta/memory/head.hpp"

namespace qdelta::python {
namespace {

using memory::Head;

/// A vector stays one.
template <class Dense>
nb::object dense_to_numpy(const Dense& dense) {
  const View all = view(dense);
  return to_numpy(Tensor(Dense::IsVectorAtCompileTime ? all.select(1, 0) : all));
}

memory::Matrix matrix_argument(const char* name, nb::handle array) {
  Arrays arrays;
  const View given = arrays.read(name, array);
  if (given.rank() != 2) throw Error(name, "a matrix", detail::describe(given));
  detail::require_usable({name, given}, Device::cpu);
  return detail::to_matrix(given);
}

memory::Write write_argument(nb::handle write) {
  return choice<memory::Write>("write", write, {"value", "residual"});
}

void bind_readings(nb::class_<Head>& head) {
  head.def("length", &Head::length)
      .def("readers", &Head::readers)
      .def("scale", &Head::scale)
      .def("keys", [](const Head& h) { return dense_to_numpy(h.keys()); })
      .def("state", [](const Head& h, Index tokens) { return dense_to_numpy(h.state(tokens)); })
      .def("outputs", [](const Head& h, Index reader) { return dense_to_numpy(h.outputs(reader)); })
      .def("contents",
           [](const Head& h, nb::handle write) {
             return dense_to_numpy(h.contents(write_argument(write)));
           })
      .def("access",
           [](const Head& h, Index query, nb::handle write, Index reader) {
             const memory::Access found = h.access(query, write_argument(write), reader);
             return nb::make_tuple(dense_to_numpy(found.weights), dense_to_numpy(found.rest));
           })
      .def("access_map",
           [](const Head& h, nb::handle write, Index reader) {
             return dense_to_numpy(h.access_map(write_argument(write), reader));
           })
      .def("retention",
           [](const Head& h, Index tokens, nb::handle write) {
             const memory::Retention found = h.retention(tokens, write_argument(write));
             return nb::make_tuple(dense_to_numpy(found.keys), dense_to_numpy(found.contents),
                                   dense_to_numpy(found.rest));
           })
      .def("fading", [](const Head& h, Index token, nb::handle write) {
        return dense_to_numpy(h.fading(token, write_argument(write)));
      });
}

void bind_interventions(nb::class_<Head>& head) {
  head.def("block",
           [](Head& h, Index begin, Index end, nb::handle write) {
             h.block({begin, end}, write_argument(write));
           })
      .def("replace_writes",
           [](Head& h, Index begin, Index end, const Head& donor, Index from) {
             h.replace_writes({begin, end}, donor, from);
           })
      .def("turn_keys",
           [](Head& h, Index begin, Index end, nb::handle toward, double amount) {
             const memory::Matrix column = matrix_argument("toward", toward);
             detail::require_size("toward", column, {h.keys().cols(), 1});
             h.turn_keys({begin, end}, column, amount);
           })
      .def("set_state",
           [](Head& h, Index tokens, nb::handle state) {
             h.set_state(tokens, matrix_argument("state", state));
           })
      .def("add_to_state",
           [](Head& h, Index tokens, nb::handle edit) {
             h.add_to_state(tokens, matrix_argument("edit", edit));
           })
      .def("patch_outputs",
           [](Head& h, Index begin, Index end, nb::handle outputs, Index reader) {
             h.patch_outputs({begin, end}, matrix_argument("outputs", outputs), reader);
           })
      .def("changes_state", &Head::changes_state)
      .def("changed_outputs", [](const Head& h, Index reader) {
        nb::list tokens;
        for (Index t = 0; t < h.length(); ++t) {
          if (h.changes_output(t, reader)) tokens.append(t);
        }
        return tokens;
      });
}

const Binding kMemory([](nb::module_& module) {
  nb::class_<Head> head(module, "MemoryHead");
  head.def("__init__", [](Head* self, const nb::tuple& fields, Index sequence, Index value_head) {
    const Call call(fields);
    new (self) Head(call.inputs, call.states, {sequence, value_head});
  });
  bind_readings(head);
  bind_interventions(head);
  module.def("validate", [](const nb::tuple& fields) {
    const Call call(fields);
    detail::validate_inputs(call.inputs, call.states);
  });
});

}  // namespace
}  // namespace qdelta::python
