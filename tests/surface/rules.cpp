// What <qdelta/rules.hpp> promises.
#include "qdelta/rules.hpp"

#include "qdelta/reference/executor.hpp"
#include "surface/pin.hpp"

namespace qdelta::test {
namespace {

TEST_CASE("the fields of the other rules") {
  using M = MambaInputs;
  Fields<M>().next<View>({&M::x, &M::dt, &M::a, &M::b, &M::c, &M::d});
  using N = MambaGradients;
  Fields<N>().next<MutableView>({&N::x, &N::dt, &N::a, &N::b, &N::c, &N::d, &N::initial_state});
  using D = DplrInputs;
  Fields<D>()
      .next<View>({&D::q, &D::k, &D::v, &D::a, &D::b, &D::log_decay})
      .next<std::optional<double>>({&D::scale});
  using G = DplrGradients;
  Fields<G>().next<MutableView>(
      {&G::q, &G::k, &G::v, &G::a, &G::b, &G::log_decay, &G::initial_state});
}

[[maybe_unused]] void other_rules(Reference where, const States& states, const MutableView& out,
                                  const OutputGradients& given, const Options& options) {
  PIN_CALL(void, retnet(where, Inputs{}, states, out, options));
  PIN_CALL(void, mamba(where, MambaInputs{}, states, out, options));
  PIN_CALL(void, mamba2(where, MambaInputs{}, states, out, options));
  PIN_CALL(void, dplr(where, DplrInputs{}, states, out, options));
  PIN_CALL(void, rwkv7(where, DplrInputs{}, states, out, options));
  PIN_CALL(void, retnet_backward(where, Inputs{}, states, given, InputGradients{}, options));
  PIN_CALL(void, mamba_backward(where, MambaInputs{}, states, given, MambaGradients{}, options));
  PIN_CALL(void, mamba2_backward(where, MambaInputs{}, states, given, MambaGradients{}, options));
  PIN_CALL(void, dplr_backward(where, DplrInputs{}, states, given, DplrGradients{}, options));
  PIN_CALL(void, rwkv7_backward(where, DplrInputs{}, states, given, DplrGradients{}, options));
}

}  // namespace
}  // namespace qdelta::test
