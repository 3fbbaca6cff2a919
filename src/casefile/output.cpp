#include "casefile/output.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <fstream>
#include <random>

namespace qdelta::casefile {
namespace {

namespace fs = std::filesystem;

void require_written(bool success) {
  if (!success) throw FileError(std::string("cannot write: ") + std::strerror(errno));
}

void write_to(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  std::ofstream out(path, std::ios::binary);
  require_written(out.good());
  write(out);
  out.close();
  require_written(out.good());
}

/// A new file that removes itself unless it has been moved into place. Signals that would end the
/// program wait for that, if they reach this thread.
class Draft {
 public:
  explicit Draft(const fs::path& folder)
      : path_(folder / (".qdelta-" + std::to_string(std::random_device()()) + ".part")),
        descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
    require_written(descriptor_ >= 0);
    sigset_t ending;
    sigemptyset(&ending);
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&ending, signal);
    pthread_sigmask(SIG_BLOCK, &ending, &blocked_before_);
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    close(descriptor_);
    unlink(path_.c_str());
    pthread_sigmask(SIG_SETMASK, &blocked_before_, nullptr);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

  void replace(const fs::path& target) const {
    require_written(fsync(descriptor_) == 0 || errno == EINVAL);
    require_written(rename(path_.c_str(), target.c_str()) == 0);
  }

 private:
  fs::path path_;
  int descriptor_;
  sigset_t blocked_before_{};
};

/// Where a chain of links ends, even if no file is there yet.
fs::path behind_links(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code ignored;
  for (int hop = 0; hop < kMostLinks && is_symlink(path, ignored); ++hop) {
    path = path.parent_path() / read_symlink(path, ignored);
  }
  return path;
}

}  // namespace

std::string printable(const fs::path& path) {
  const std::string text = path.string();
  const auto is_control = [](unsigned char c) { return c < ' ' || c == 0x7f; };
  const bool plain = !text.empty() && std::none_of(text.begin(), text.end(), is_control);
  return plain ? text : json_string(text);
}

void write_whole(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  naming_file(path, [&] {
    std::error_code ignored;
    const fs::file_status old = status(path, ignored);
    if (exists(old) && !is_regular_file(old)) return write_to(path, write);
    require_written(!exists(old) || access(path.c_str(), W_OK) == 0);
    const fs::path target = behind_links(path);
    const Draft draft(target.parent_path());
    if (exists(old)) permissions(draft.path(), old.permissions(), ignored);
    write_to(draft.path(), write);
    draft.replace(target);
  });
}

}  // namespace qdelta::casefile
