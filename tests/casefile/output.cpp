// A file is replaced whole or not at all.
#include "casefile/output.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "support/scratch.hpp"
#include "support/test.hpp"

namespace qdelta::casefile {
namespace {

namespace fs = std::filesystem;

void write_new(std::ostream& out) { out << "new"; }

/// Writes in a child process, which gets `signal` halfway.
void write_until(int signal, const std::string& path) {
  const pid_t child = fork();
  if (child == 0) {
    std::signal(SIGTERM, SIG_DFL);
    write_whole(path, [&](std::ostream& out) {
      out << "n" << std::flush;
      raise(signal);
      out << "ew";
    });
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  REQUIRE(WIFSIGNALED(status));
}

TEST_CASE("an existing file stays whole") {
  const test::Scratch scratch;
  const std::string path = scratch / "out";
  test::write_file(path, "old");

  SECTION("when the writer throws") {
    const auto give_up = [](std::ostream& out) {
      out << "half" << std::flush;
      throw std::runtime_error("stop");
    };
    CHECK_THROWS_WITH(write_whole(path, give_up), "stop");
    CHECK(test::read_file(path) == "old");
    CHECK(scratch.file_count() == 1);
  }
  SECTION("when the process is killed") {
    write_until(SIGKILL, path);
    CHECK(test::read_file(path) == "old");
  }
  SECTION("when the process is asked to end, which waits for the new file") {
    write_until(SIGTERM, path);
    CHECK(test::read_file(path) == "new");
    CHECK(scratch.file_count() == 1);
  }
}

TEST_CASE("a link is followed, and permissions are kept") {
  const test::Scratch scratch;
  constexpr fs::perms kPrivate = fs::perms::owner_read | fs::perms::owner_write;
  test::write_file(scratch / "target", "old");
  fs::permissions(scratch / "target", kPrivate);
  fs::create_symlink("target", scratch / "link");
  write_whole(scratch / "link", write_new);
  CHECK(fs::is_symlink(scratch / "link"));
  CHECK(test::read_file(scratch / "target") == "new");
  CHECK(fs::status(scratch / "target").permissions() == kPrivate);
}

TEST_CASE("a place that cannot be written is named with the reason") {
  const test::Scratch scratch;
  CHECK_THROWS_WITH(write_whole(scratch / "absent/out", write_new),
                    test::contains("absent/out: cannot write: No such file"));
  CHECK_THROWS_WITH(write_whole(scratch / ".", write_new), test::contains("Is a directory"));
  CHECK(scratch.file_count() == 0);
}

}  // namespace
}  // namespace qdelta::casefile
