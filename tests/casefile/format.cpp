// The safetensors format, from bytes that are written out here.
#include <cstring>
#include <sstream>

#include "casefile/safetensors.hpp"
#include "support/scratch.hpp"
#include "support/test.hpp"

namespace qdelta::casefile {
namespace {

using namespace std::string_literals;
using test::contains;
using test::length_field;
using test::safetensors_bytes;

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + "}";
}

Archive parse(const std::string& bytes) {
  std::istringstream in(bytes);
  return read_archive(in);
}

std::string bytes_of(const Archive& archive) {
  std::ostringstream out;
  write_archive(out, archive);
  return out.str();
}

/// No metadata, a header of odd length, and a one-byte tensor that leaves the rest unaligned.
std::string untidy_file() {
  return safetensors_bytes(
      "{" + entry("mask", "BOOL", "[1]", "[0,1]") + "," + entry("single", "F32", "[1,2]", "[1,9]") +
          "," + entry("brain", "BF16", "[1]", "[9,11]") + "," +
          entry("half", "F16", "[1]", "[11,13]") + "," + entry("step", "I32", "[]", "[13,17]") +
          "," + entry("empty", "F64", "[3,0]", "[4,4]") + "} ",
      "\x01\0\0\x80\x3f\0\0\x20\xc0\x40\x40\0\x38\x07\0\0\0"s);
}

void check_untidy(const Archive& archive) {
  CHECK(archive.tensors.at("single").shape() == Dims{1, 2});
  CHECK(archive.tensors.at("single").view().get(0, 0) == 1.0);
  CHECK(archive.tensors.at("single").view().get(0, 1) == -2.5);
  CHECK(archive.tensors.at("brain").view().get(0) == 3.0);
  CHECK(archive.tensors.at("half").view().get(0) == 0.5);
  CHECK(archive.tensors.at("empty").shape() == Dims{3, 0});
  CHECK(archive.opaque.at("mask").bytes == "\x01");
  CHECK(archive.opaque.at("step").bytes == "\x07\0\0\0"s);
}

TEST_CASE("unaligned tensors, scalars and foreign types are read, and survive a save") {
  const Archive archive = parse(untidy_file());
  check_untidy(archive);
  check_untidy(parse(bytes_of(archive)));
}

TEST_CASE("a written file has no gaps, and each tensor is aligned for its type") {
  const std::string bytes = bytes_of(parse(untidy_file()));
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  CHECK(length % 8 == 0);
  const Index data_bytes = std::ssize(bytes) - 8 - static_cast<Index>(length);
  Index reached = 0;
  for (const Entry& one : parse_header(bytes.substr(8, length), data_bytes).entries) {
    if (one.begin == one.end) continue;
    CHECK(one.begin == reached);
    if (const auto type = dtype_named(one.dtype)) CHECK(one.begin % size_of(*type) == 0);
    reached = one.end;
  }
  CHECK(reached == data_bytes);
}

TEST_CASE("metadata may be null, or hold values that are not strings") {
  CHECK(parse(safetensors_bytes(R"({"__metadata__":null})")).metadata.empty());
  CHECK(parse(safetensors_bytes(R"({"__metadata__":{"l2norm":true,"scale":0.5}})")).metadata ==
        Metadata{{"l2norm", "true"}, {"scale", "0.5"}});
}

TEST_CASE("a file that is cut anywhere is called truncated") {
  const std::string whole = untidy_file();
  CHECK_THROWS_WITH(parse(""), contains("empty"));
  for (std::size_t size = 1; size < whole.size(); ++size) {
    CAPTURE(size);
    CHECK_THROWS_WITH(parse(whole.substr(0, size)), contains("truncated"));
  }
}

TEST_CASE("a faulty header is refused with its cause") {
  const auto one = [](const std::string& shape, const std::string& offsets) {
    return "{" + entry("a", "F32", shape, offsets) + "}";
  };
  const std::string first = entry("a", "F32", "[2]", "[0,8]");
  const std::pair<std::string, const char*> faults[] = {
      {"{" + first + "," + entry("b", "F32", "[2]", "[4,12]") + "}", "overlap"},
      {"{" + first + "," + entry("b", "U8", "[1]", "[7,8]") + "}", "overlap"},
      {"{" + first + "," + first + "}", R"(names "a" twice)"},
      {one("[4294967296,4294967296]", "[0,0]"), "overflows"},
      {one("[0,4611686018427387904,4]", "[0,0]"), "overflows"},
      {one("[1099511627776]", "[0,4398046511104]"), "truncated"},
      {one("[3]", "[0,8]"), "takes 12 bytes, but data_offsets give 8"},
      {one("[-2]", "[0,8]"), "whole numbers"},
      {one("[2.0]", "[0,8]"), "whole numbers"},
      {one("[2]", "[0,18446744073709551615]"), "whole numbers"},
      {one("[2]", "[8,0]"), "[begin, end]"},
      {one("[2]", "[8]"), "[begin, end]"},
      {one("[1e999]", "[0,8]"), "not valid JSON"},
      {R"({"a":{"dtype":"F32"}})", "expected data_offsets"},
      {R"({"a":7})", "expected dtype, shape and data_offsets"},
      {R"({"__metadata__":[1]})", "__metadata__: expected an object"},
      {R"({"a":)", "not valid JSON"},
      {"{\"\xff\":1}", "not valid JSON"},
      {"", "not valid JSON"},
      {"[]", "not a JSON object"},
      {R"({"a":)" + std::string(1'000'000, '['), "nested too deeply"}};
  for (const auto& fault : faults) {
    CAPTURE(fault.first.substr(0, 200));
    const std::string bytes = safetensors_bytes(fault.first, std::string(16, '\0'));
    CHECK_THROWS_AS(parse(bytes), FileError);
    CHECK_THROWS_WITH(parse(bytes), contains(fault.second));
  }
}

TEST_CASE("a header may be as long as the limit, and no longer") {
  std::string header = "{}" + std::string(kMaxHeaderBytes - 2, ' ');
  CHECK(parse(safetensors_bytes(header)).tensors.empty());
  CHECK_THROWS_WITH(parse(safetensors_bytes(header + ' ')), contains("header too large"));
  CHECK_THROWS_WITH(parse(length_field(~0ULL) + "{}"), contains("header too large"));
}

TEST_CASE("other formats are named") {
  const std::string rest(64, 'x');
  CHECK_THROWS_WITH(parse("PK\x03\x04\0\0\x08\x08"s + rest), contains(".npz and PyTorch's .pt"));
  CHECK_THROWS_WITH(parse("\x93NUMPY\x01\0"s + rest), contains(".npy"));
  CHECK_THROWS_WITH(parse("\x80\x02\x8a\x0al\xfc\x9c\x46" + rest), contains("pickle"));
  CHECK_THROWS_WITH(parse("version https://" + rest), contains("Git LFS"));
  CHECK_THROWS_WITH(parse("q,k,v\n1,2,3\n"), contains("not a safetensors file"));
  // A header of 0x280 bytes makes a file start as a pickle does.
  CHECK(parse(safetensors_bytes("{}" + std::string(0x280 - 2, ' '))).tensors.empty());
}

TEST_CASE("a path that is no file is named with the reason") {
  const test::Scratch scratch;
  CHECK_THROWS_WITH(read_archive(scratch / "absent"), contains("absent: cannot open: No such"));
  CHECK_THROWS_WITH(read_archive(scratch / "."), contains("a directory"));
}

TEST_CASE("any bytes make a printable JSON string") {
  CHECK(json_string("a\"b\\\n\x1b") == R"("a\"b\\\n\u001b")");
  CHECK(json_string("λ\xff") == R"("\u03bb\ufffd")");
  CHECK(excerpt(std::string(1000, 'x')).size() < 70);
}

}  // namespace
}  // namespace qdelta::casefile
