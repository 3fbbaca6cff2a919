// Guesses at what the author of a file meant.
#pragma once

#include "casefile/casefile.hpp"

namespace qdelta::casefile {

/// For a case that is not valid: a sentence on the convention under which it would be, or nothing.
std::string likely_cause(const Case& c);

/// For a valid case: adds a note on each thing that is allowed, but more likely a mistake.
void add_doubts(CaseFile& file);

}  // namespace qdelta::casefile
