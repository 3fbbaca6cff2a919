// Tells whether a thread has come through a fork.
//
// GNU OpenMP keeps a pool of workers for each thread that has led a team. A child process inherits
// the pool of the thread that forked, but not the workers, and its next team waits for them for
// ever. Any library in the parent may have made that pool, before this one was even loaded.
#pragma once

#ifdef _WIN32

namespace qdelta::detail::cpu {

inline bool thread_was_forked() { return false; }  // Windows has no fork

}  // namespace qdelta::detail::cpu

#else

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace qdelta::detail::cpu {

/// Linux's PF_FORKNOEXEC, in the ninth field of /proc/self/stat. False where there is no such file.
inline bool forked_without_exec() {
  char line[256] = {};
  if (std::FILE* file = std::fopen("/proc/self/stat", "re")) {
    line[std::fread(line, 1, sizeof line - 1, file)] = '\0';
    std::fclose(file);
  }
  const char* name_end = std::strrchr(line, ')');
  unsigned flags = 0;
  return name_end != nullptr &&
         std::sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 && (flags & 0x40U) != 0;
}

/// The process that loaded this code, or 0 if that was a forked child already.
inline const pid_t unforked_process = forked_without_exec() ? 0 : getpid();

inline bool thread_was_forked() {
  const pid_t process = getpid();
  if (process == unforked_process) return false;
#ifdef __linux__
  return syscall(SYS_gettid) == process;  // the child's other threads started after the fork
#else
  return true;
#endif
}

}  // namespace qdelta::detail::cpu

#endif
