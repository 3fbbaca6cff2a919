// forward, advance and backward, and the reports on them. Each takes a Call, any further
// arguments in a dict, and the two fields of a Context.
#include <string_view>
#include <utility>

#include "executors.hpp"
#include "results.hpp"

namespace qdelta::python {
namespace {

detail::Problem forward_problem(const Call& call) {
  return detail::validate(call.inputs, call.states, call.out, call.options, device_of(call));
}

detail::BackwardProblem backward_problem(const Call& call) {
  return detail::validate_backward(call.inputs, call.states, call.given, call.wanted, call.options,
                                   device_of(call));
}

/// The new output, or None if the call has one.
nb::object complete_output(Call& call) {
  if (!call.out) return new_output(call);
  if (call.out_dtype.is_none()) return nb::none();
  throw Error("out_dtype", "none beside out", nb::repr(call.out_dtype).c_str());
}

/// The call's initial state is the `state` of `advance`.
void continue_in_place(Call& call, const nb::tuple& fields) {
  static const nb::handle kState = PyUnicode_InternFromString("initial_state");
  call.states.final = call.arrays.write("final_state", nb::getattr(fields, kState));
  if (call.source) call.states.initial = call.source;
}

/// Returns the output, and the final state or None.
nb::tuple forward(const nb::tuple& fields, bool final_state, int threads, std::uintptr_t stream) {
  Call call(fields, Py_None);
  const nb::object out = new_output(call);
  const nb::object state = final_state ? new_state(call) : nb::none();
  run(call, {threads, stream}, forward_problem(call));
  return nb::make_tuple(out, state);
}

/// Python calls the final states `state`, and the initial ones too unless they are a `source`.
template <class Work>
auto naming_the_state(const nb::dict& more, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    const bool has_source = more.contains("source") && !more["source"].is_none();
    raise_error(error.message([&](std::string_view name) -> std::string_view {
      if (name == "initial_state" && has_source) return "source";
      if (name == "initial_state" || name == "final_state") return "state";
      return detail::name_in(&detail::Argument::python, name);
    }));
  }
}

/// Returns the output.
nb::object advance(const nb::tuple& fields, const nb::dict& more, int threads,
                   std::uintptr_t stream) {
  return naming_the_state(more, [&] {
    Call call(fields, more);
    continue_in_place(call, fields);
    const nb::object out = complete_output(call);
    run(call, {threads, stream}, forward_problem(call));
    return out.is_none() ? nb::object(more["out"]) : out;
  });
}

void backward(const nb::tuple& fields, const nb::dict& more, int threads, std::uintptr_t stream) {
  Call call(fields, more);
  detail::for_each_tensor(
      [](const detail::Argument& argument, const auto& tensor) {
        if (argument.is(detail::kWritten) && tensor) prefer_huge_pages(tensor);
      },
      call);
  run(call, {threads, stream}, backward_problem(call));
}

nb::dict fields_of(const KernelChoice& report) {
  nb::dict fields;
  fields["kernel"] = report.kernel;
  fields["method"] = name_of(report.method);
  fields["workspace_bytes"] = report.workspace_bytes;
  fields["reason"] = report.reason;
  fields["obstacle"] = report.obstacle;
  return fields;
}

nb::dict explain_forward(const nb::tuple& fields, int threads, std::uintptr_t stream) {
  Call call(fields, Py_None);
  const nb::object out = new_output(call);
  const nb::object state = new_state(call);
  return fields_of(explain(call, {threads, stream}, forward_problem(call)));
}

nb::dict explain_advance(const nb::tuple& fields, const nb::dict& more, int threads,
                         std::uintptr_t stream) {
  return naming_the_state(more, [&] {
    Call call(fields, more);
    continue_in_place(call, fields);
    const nb::object out = complete_output(call);
    return fields_of(explain(call, {threads, stream}, forward_problem(call)));
  });
}

nb::dict explain_backward(const nb::tuple& fields, const nb::dict& more, int threads,
                          std::uintptr_t stream) {
  Call call(fields, more);
  const nb::object out = new_output(call);
  call.given.out = std::exchange(call.out, {});
  return fields_of(explain(call, {threads, stream}, backward_problem(call)));
}

const Binding kKernels([](nb::module_& module) {
  module.def("forward", forward);
  module.def("advance", advance);
  module.def("backward", backward);
  module.def("explain_forward", explain_forward);
  module.def("explain_advance", explain_advance);
  module.def("explain_backward", explain_backward);
});

}  // namespace
}  // namespace qdelta::python
