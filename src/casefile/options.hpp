// The options of a case, as strings in a file's metadata.
#pragma once

#include "casefile/casefile.hpp"

namespace qdelta::casefile {

/// Moves the options out of `file.rest.metadata`. Words may be in any case, with any punctuation.
void take_options(CaseFile& file);

/// Puts them back, each in its standard spelling.
void put_options(CaseFile& file);

/// In any of the spellings that `take_options` reads.
bool is_true_or_false(std::string_view text);

}  // namespace qdelta::casefile
