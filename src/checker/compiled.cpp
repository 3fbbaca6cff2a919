// The part of the checker that is slow to compile, once for the program, Python and the tests.
#include "qdelta/check/verify.hpp"

namespace qdelta::detail::checker {

template Report judge_recording(const Recording&, const CheckOptions&);
template Verification judge_methods(Case, Results, Results, const CheckOptions&);

}  // namespace qdelta::detail::checker
